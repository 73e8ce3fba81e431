"""What the host needs to run a dynamic model: the source's nodes in order, with known parts replaced by launches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal, TypeAlias

import onnx
from pydantic import Field, InstanceOf

from npulab.compiler.frontend.signature import DeclaredInput, Parameter
from npulab.compiler.graph import Weight

SEQUENCE_OPS = frozenset(
    {
        *("SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SequenceAt", "SequenceLength"),
        *("SplitToSequence", "ConcatFromSequence", "SequenceMap"),
        *("Optional", "OptionalGetElement", "OptionalHasElement"),
    }
)
"""The host keeps the lists and optionals itself, while their tensors stay where they are."""


@dataclass(frozen=True)
class HostNode:
    encoded: bytes
    """An ONNX node. Its subgraphs have kept only their inputs and outputs."""
    reason: str
    bodies: dict[str, "HostBody"] = field(default_factory=dict)
    frees: tuple[str, ...] = ()
    """The values that nothing reads after this step."""
    kind: Literal["node"] = "node"

    @cached_property
    def node(self) -> onnx.NodeProto:
        node: onnx.NodeProto = onnx.NodeProto.FromString(self.encoded)
        return node


@dataclass(frozen=True)
class SubmodelCall:
    name: str
    submodels: tuple[int, ...]
    """Several, if the part has gears."""
    inputs: tuple[str, ...]
    updates: dict[str, str] = field(default_factory=dict)
    """Beside the submodel's outputs, the names that the new values of its variables go by."""
    frees: tuple[str, ...] = ()
    kind: Literal["submodel"] = "submodel"


Step: TypeAlias = Annotated[HostNode | SubmodelCall, Field(discriminator="kind")]


@dataclass(frozen=True)
class HostBody:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    weights: dict[str, int]
    """By name, positions in the plan's weights."""
    variables: dict[str, str]
    """By name, the region that holds each variable or buffer of the caller's."""

    def nested_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies.values() if isinstance(step, HostNode) else ():
                yield from body.nested_steps()


@dataclass(frozen=True)
class HostPlan:
    declared: tuple[DeclaredInput, ...]
    parameters: tuple[Parameter, ...]
    opsets: dict[str, int]
    body: HostBody
    fallback: dict[str, int]
    """The nodes that are sure to need `onnx.reference`."""
    keys: tuple[str, ...] = ()
    resident_keys: tuple[str, ...] = ()
    """Tell when a weight that a kernel needs follows from `weights`, and when the device holds it already."""
    weights: Annotated[tuple[InstanceOf[Weight], ...], Field(exclude=True)] = field(default=())

    @property
    def weight_bytes(self) -> int:
        return sum(weight.type.nbytes for weight in self.weights)

    @property
    def nodes(self) -> list[HostNode]:
        return [step for step in self.body.nested_steps() if isinstance(step, HostNode)]
