"""What the ends of each tensor ask of its layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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


End: TypeAlias = Layout | Decision
"""What a node asks of one of its operands."""


class Tie(NamedTuple):
    """An input that must be read where it lies."""

    reader: Node
    position: int


@dataclass(frozen=True)
class Demands:
    graph: Graph
    ends: Mapping[Node, Sequence[End]]
    """For each input, and then for each output."""
    ties: Sequence[Tie]

    def at_producer(self, value: Value) -> End:
        return self.ends[value.node][len(value.node.inputs) + value.index]

    @cached_property
    def at_readers(self) -> Mapping[Value, Sequence[End]]:
        """The host reads the model's outputs, in ND."""
        asked: defaultdict[Value, list[End]] = defaultdict(list)
        for node, ends in self.ends.items():
            for value, end in zip(node.inputs, ends, strict=False):
                asked[value].append(end)
        for value in self.graph.outputs.values():
            asked[value].append(Layout.ND)
        return dict(asked)

    @cached_property
    def decisions(self) -> Sequence[Decision]:
        """In the graph's order."""
        return list(dict.fromkeys(end for ends in self.ends.values() for end in ends if isinstance(end, Decision)))

    @cached_property
    def required(self) -> Sequence[Layout]:
        """The blocked layouts that some kernel cannot do without."""
        asked = {end for ends in self.ends.values() for end in ends}
        return [layout for layout in BLOCKED if layout in asked]


def is_constant(value: Value) -> bool:
    """Whether it can be stored in whichever layouts its readers like."""
    return isinstance(value.op, Constant) and not value.node.after


def find_demands(graph: Graph) -> Demands:
    return Demands(graph, {node: _ends(node) for node in graph.nodes}, list(_ties(graph)))


def _ends(node: Node) -> list[End]:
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


def _ties(graph: Graph) -> Iterator[Tie]:
    """An update of a converted copy would be lost. A gradient is also reduced in the layout that it is applied in."""
    in_variables: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.op, Variable | Input) or (isinstance(node.op, View) and node.inputs[0] in in_variables):
            in_variables.add(node.output)
        elif isinstance(node.op, Assignment):
            for result, position in zip(node.outputs, node.op.overwrites(node), strict=False):
                if node.inputs[position] in in_variables:
                    in_variables.add(result)
                    yield from _back_through_views(Tie(node, position))
        if isinstance(node.op, Update) and isinstance((gradient := node.op.gradient_of(node)).op, Communication):
            yield Tie(node, node.inputs.index(gradient))


def _back_through_views(tie: Tie) -> Iterator[Tie]:
    yield tie
    while isinstance((value := tie.reader.inputs[tie.position]).op, View):
        tie = Tie(value.node, 0)
        yield tie
