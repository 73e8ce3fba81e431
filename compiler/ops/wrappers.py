"""The base of the kernels that are another op's, on operands that lie in some other way."""

from collections.abc import Sequence
from typing import Annotated, Any

from npulab.compiler.graph import Op
from npulab.compiler.graph.layouts import Types
from npulab.compiler.graph.nodes import with_gaps
from npulab.compiler.graph.op import STORED_WITH_ITS_NAME
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass, Work


class Wrapper(Op, abstract=True):
    """It goes by the name of its `op`, and costs what that does on the operands that it is shown."""

    domain = None

    op: Annotated[Op, *STORED_WITH_ITS_NAME]
    absent: tuple[int, ...]
    """The positions of the op's optional inputs that were left open."""

    @property
    def type_name(self) -> str:
        return self.op.type_name

    @property
    def op_class(self) -> OpClass:  # type: ignore[override]
        return self.op.op_class

    def infer(self, *inputs: TensorType) -> TensorType | tuple[TensorType, ...]:
        return self.op.infer(*with_gaps(self.shown_types(inputs), self.absent))

    def compute(self, *inputs: Array) -> Any:
        return self.op.compute(*with_gaps(self.shown(inputs), self.absent))

    def work(self, inputs: Types, outputs: Types) -> Work:
        return self.op.work(self.shown_types(inputs), outputs)

    def workspaces(self, inputs: Types, outputs: Types) -> Sequence[int]:
        return self.op.workspaces(self.shown_types(inputs), outputs)

    def shown(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The op's inputs, from the node's."""
        raise NotImplementedError

    def shown_types(self, inputs: Types) -> Types:
        raise NotImplementedError
