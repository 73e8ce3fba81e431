"""Control flow in the form that the device runs."""

from collections.abc import Sequence
from typing import Literal

from npulab.compiler.graph import Graph, Node
from npulab.compiler.graph.layouts import plain
from npulab.compiler.ops.training import Assignment
from npulab.simulator.program.tensors import TensorType
from npulab.simulator.program.work import OpClass


class Steered(Assignment):
    """An If, Case or While whose bodies read nothing but their inputs.

    Its first `state` inputs are every body's first, and are updated in place. A While is nothing but that: its
    bodies are the condition and an update of the state. A branch's last input is its selector, and its results follow
    the state among the outputs.
    """

    op_class = OpClass.OTHER
    layouts = staticmethod(plain)

    kind: Literal["If", "Case", "While"]
    slots: tuple[str, ...]
    bodies: tuple[Graph, ...]
    feeds: tuple[tuple[int, ...], ...]
    """The positions of the inputs that each body takes."""
    state: int

    @property
    def type_name(self) -> str:
        return self.kind

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return dict(zip(self.slots, self.bodies, strict=True))

    @property
    def attributes(self) -> dict[str, object]:
        return {"kind": self.kind, "feeds": self.feeds, "state": self.state}

    @property
    def is_loop(self) -> bool:
        return self.kind == "While"

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        results = () if self.is_loop else self.bodies[0].outputs.values()
        return *inputs[: self.state], *(value.type for value in results)

    def overwrites(self, node: Node) -> Sequence[int]:
        return range(self.state)
