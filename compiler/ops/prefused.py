"""A fusion that the model's author has chosen."""

from collections.abc import Sequence

from npulab.compiler.graph import Graph, Node, ShapeError, Value
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.control import ControlFlow
from npulab.compiler.ops.fused import MAX_OPS, Fused, as_kernel, is_elementwise
from npulab.compiler.ops.storage import Source
from npulab.simulator.program.tensors import TensorType


class Fuse(ControlFlow):
    """Runs `body`, a graph of elementwise ops with one output, as one kernel. Its node is that kernel's."""

    domain = DEVICE_DOMAIN

    body: Graph

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results("body", inputs)

    def node(self, *arguments: Value | None, after: Sequence[Node] = ()) -> Node:
        inputs = [value for value in arguments if value]
        self.infer(*(value.type for value in inputs))
        kernel, given = as_kernel(Fused, self._steps()), dict(zip(self.body.inputs, inputs, strict=True))
        return kernel.op.node(*(given.get(value, value) for value in kernel.inputs), after=after)

    def _steps(self) -> list[Node]:
        steps = [node for node in self.body.nodes if not isinstance(node.op, Source)]
        if odd := next((node for node in steps if not is_elementwise(node)), None):
            raise ShapeError(f"its body holds {odd.name!r} ({odd.op.type_name}), which is no elementwise vector op")
        if not 1 <= len(steps) <= MAX_OPS or list(self.body.outputs.values()) != [steps[-1].output]:
            raise ShapeError(f"its body must give one result, of 1 to {MAX_OPS} ops")
        return steps
