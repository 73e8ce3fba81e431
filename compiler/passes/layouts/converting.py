"""Rebuilds a graph in the chosen layouts, with a conversion wherever a reader wants another than its producer gives."""

from dataclasses import replace

from npulab.compiler.graph import Graph, Node, Op, Value, Weight, origin
from npulab.compiler.ops.conversions import Relabel, TransData
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.storage import Constant, Variable
from npulab.compiler.passes.layouts.choosing import Chosen, layout_of
from npulab.compiler.passes.layouts.demands import Demands, is_constant
from npulab.compiler.passes.layouts.reasons import described, find_reasons
from npulab.simulator.program.layouts import keeps_bytes, stored_as
from npulab.simulator.program.tensors import Layout


def convert(demands: Demands, chosen: Chosen) -> Graph:
    graph, copies = demands.graph, _Copies(demands, chosen)
    for node in graph.nodes:
        copies.add(node)
    return replace(
        graph,
        inputs=tuple(copies.value(value, Layout.ND, value.node) for value in graph.inputs),
        outputs={name: copies.value(value, Layout.ND, value.node) for name, value in graph.outputs.items()},
        effects=tuple(copies.nodes[node] for node in graph.effects),
    )


class _Copies:
    def __init__(self, demands: Demands, chosen: Chosen) -> None:
        self.nodes: dict[Node, Node] = {}
        self._demands = demands
        self._chosen = chosen
        self._reasons = find_reasons(demands, chosen)
        self._converted: dict[tuple[Value, Layout], Value] = {}
        self._packed: dict[tuple[Weight, Layout], Weight] = {}

    def add(self, node: Node) -> None:
        layouts = [layout_of(demand, self._chosen) for demand in self._demands.of_node[node]]
        taken, given = layouts[: len(node.inputs)], layouts[len(node.inputs) :]
        inputs = tuple(self.value(value, layout, node) for value, layout in zip(node.inputs, taken, strict=True))
        types = [stored_as(value.type, layout) for value, layout in zip(node.outputs, given, strict=True)]
        after = tuple(self.nodes[earlier] for earlier in node.after)
        with origin(node.origin):
            self.nodes[node] = Node(self._op(node, taken, given), inputs, types, node.absent, after)

    def value(self, old: Value, layout: Layout, reader: Node, why: str = "") -> Value:
        """What stands for `old` in `layout`. It is made for the first reader that asks, and serves the others too."""
        made = self.nodes[old.node].outputs[old.index]
        if made.type.layout == layout:
            return made
        if (old, layout) not in self._converted:
            self._converted[old, layout] = self._convert(old, made, layout, reader, why or self._reasons[old, layout])
        return self._converted[old, layout]

    def _op(self, node: Node, taken: list[Layout], given: list[Layout]) -> Op:
        match node.op:
            case Variable(initial) as variable:
                return replace(variable, initial=initial.in_layout(given[0]))
            case Transpose() as transpose if taken != given:
                why = self._reasons.get((node.output, given[0]), f"{described(node)} gives {given[0]}")
                return TransData(why, given[0], transpose.axes(node.output.type.rank))
        return node.op

    def _convert(self, old: Value, made: Value, layout: Layout, reader: Node, why: str) -> Value:
        if isinstance(old.op, Constant) and is_constant(old):
            weight = old.op.weight  # constants that share a weight go on sharing it, so that it is stored once
            with origin(old.node.origin):
                return Constant(self._packed.setdefault((weight, layout), weight.in_layout(layout)), old.op.name)()
        source = made if layout == Layout.ND else self.value(old, Layout.ND, reader, why)
        blocked = Layout(made.type.layout) if layout == Layout.ND else layout
        named = old.node.origin.serving(f"{old.name}/to {layout}", f"{old.name}/{layout}")
        with origin(replace(named, scope=reader.origin.scope)):
            return (Relabel(layout) if keeps_bytes(old.type, blocked) else TransData(why, layout))(source)
