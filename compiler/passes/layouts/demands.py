"""What each tensor's producer and readers ask of its layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeAlias

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.graph.layouts import Choice, Layouts, plain
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.storage import Constant, Input, Variable
from npulab.compiler.ops.training import Assignment, Update
from npulab.compiler.ops.views import View
from npulab.simulator.errors import InputError
from npulab.simulator.program.layouts import fits
from npulab.simulator.program.tensors import BLOCKED, Layout
from npulab.simulator.program.work import Engine


@dataclass(frozen=True, eq=False)
class Decision:
    """The one layout of some of a node's operands, which is still open."""

    node: Node
    blocked: Sequence[Layout]
    operands: Sequence[Value]

    @property
    def inputs(self) -> Sequence[Value]:
        return [value for value in self.operands if value.node is not self.node]

    @property
    def outputs(self) -> Sequence[Value]:
        return [value for value in self.operands if value.node is self.node]

    def allows(self, layout: Layout) -> bool:
        return layout in self.blocked and all(fits(value.type, layout) for value in self.operands)


LayoutDemand: TypeAlias = Layout | Decision
"""What a node asks of one of its operands."""


class InPlaceInput(NamedTuple):
    """An input that must be read where it lies."""

    reader: Node
    position: int

    @property
    def value(self) -> Value:
        return self.reader.inputs[self.position]


@dataclass(frozen=True)
class Demands:
    graph: Graph
    of_node: Mapping[Node, Sequence[LayoutDemand]]
    """What each node asks of its inputs, and then of its outputs."""
    in_place: Sequence[InPlaceInput]

    def at_producer(self, value: Value) -> LayoutDemand:
        return self.of_node[value.node][len(value.node.inputs) + value.index]

    def across(self, read: InPlaceInput) -> tuple[LayoutDemand, LayoutDemand]:
        """What the producer and the reader ask of one input."""
        return self.at_producer(read.value), self.of_node[read.reader][read.position]

    @cached_property
    def at_readers(self) -> Mapping[Value, Sequence[LayoutDemand]]:
        """What the readers of each value ask of it. The host reads the model's outputs, in ND."""
        asked: defaultdict[Value, list[LayoutDemand]] = defaultdict(list)
        for node, wanted in self.of_node.items():
            for value, demand in zip(node.inputs, wanted, strict=False):
                asked[value].append(demand)
        for value in self.graph.outputs.values():
            asked[value].append(Layout.ND)
        return dict(asked)

    @cached_property
    def decisions(self) -> Sequence[Decision]:
        """The open decisions, in the graph's order."""
        return [each for each in dict.fromkeys(chain(*self.of_node.values())) if isinstance(each, Decision)]

    @cached_property
    def required(self) -> Sequence[Layout]:
        """The blocked layouts that some kernel cannot do without."""
        asked = set(chain(*self.of_node.values()))
        return [layout for layout in BLOCKED if layout in asked]


def is_constant(value: Value) -> bool:
    """Whether a value is a constant that can be stored in whichever layouts its readers like."""
    return isinstance(value.op, Constant) and not value.node.after


def find_demands(graph: Graph) -> Demands:
    return Demands(graph, {node: _demands_of(node) for node in graph.nodes}, list(_in_place_inputs(graph)))


def _demands_of(node: Node) -> list[LayoutDemand]:
    declared = _declared(node)
    operands: defaultdict[Choice, list[Value]] = defaultdict(list)
    for value, entry in zip((*node.inputs, *node.outputs), declared, strict=True):
        if isinstance(entry, Choice):
            operands[entry].append(value)
    decisions = {choice: Decision(node, choice.blocked, values) for choice, values in operands.items()}
    return [decisions[entry] if isinstance(entry, Choice) else Layout(entry) for entry in declared]


def _declared(node: Node) -> Layouts:
    inputs, outputs = ([value.type for value in side] for side in (node.inputs, node.outputs))
    operands = (*inputs, *outputs)
    if not operands or not all(type.size for type in operands) or node.op.engine(operands) is Engine.CPU:
        return plain(inputs, outputs)
    declared, who = node.op.layouts(inputs, outputs), f"node {node.name!r} ({node.op.type_name})"
    if len(declared) != len(operands):
        raise InputError(f"{who} declares {len(declared)} layout(s) for its {len(operands)} inputs and outputs")
    for entry, type in zip(declared, operands, strict=True):
        if not isinstance(entry, Choice) and not (entry in (Layout.ND, *BLOCKED) and fits(type, entry)):
            raise InputError(f"{who} declares the layout {entry} for {type}, which cannot be stored so")
    return declared


def _in_place_inputs(graph: Graph) -> Iterator[InPlaceInput]:
    """The inputs that no conversion may stand before.

    An update of a converted copy would be lost. A gradient is also reduced in the layout that it is applied in.
    """
    in_variables: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, Variable | Input) or (isinstance(node.op, View) and node.inputs[0] in in_variables):
            in_variables.add(node.output)
        elif isinstance(node.op, Assignment):
            for result, position in zip(node.outputs, node.op.overwrites(node), strict=False):
                if node.inputs[position] in in_variables:
                    in_variables.add(result)
                    yield from _back_through_views(InPlaceInput(node, position))
        if isinstance(node.op, Update) and isinstance((gradient := node.op.gradient_of(node)).op, Communication):
            yield InPlaceInput(node, node.inputs.index(gradient))


def _back_through_views(read: InPlaceInput) -> Iterator[InPlaceInput]:
    yield read
    while isinstance(read.value.op, View):
        read = InPlaceInput(read.value.node, 0)
        yield read
