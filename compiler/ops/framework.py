"""A TensorFlow op with no translation, run on the CPU engine by TensorFlow."""

from collections.abc import Sequence

from npulab.compiler.graph import Node, ShapeError
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.fallback import Fallback
from npulab.compiler.tensorflow_parts import run_in_tensorflow
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, TensorType


class TensorFlowOp(Fallback):
    """Its `model` is a `Subgraph`, as text."""

    domain = DEVICE_DOMAIN

    def fold(self, node: Node, types: Sequence[TensorType]) -> None:
        """A weight could be read where the user has not allowed TensorFlow."""

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        try:
            return tuple(run_in_tensorflow(self.op_type, self.model.decode(), inputs))
        except InputError as error:
            raise ShapeError(str(error)) from None
