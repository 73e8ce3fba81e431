"""Copies some of a graph's nodes into another graph, which gets the tensors that they read in its own way."""

from collections.abc import Sequence

from npulab.compiler.graph import Node, Origin, Value
from npulab.compiler.ops.views import View


class Copier:
    """Views cost nothing, so one that was not copied is made again, on what stands for the tensor beneath it."""

    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}
        self.nodes: dict[Node, Node] = {}

    def add(self, node: Node, after: Sequence[Node] = (), named: Origin | None = None) -> Node:
        """Copy `node`. It keeps its control edges to the nodes that were copied, and gets those to `after`."""
        earlier = [self.nodes[other] for other in node.after if other in self.nodes]
        self.nodes[node] = copy = node.with_inputs(list(map(self.value, node.inputs)), [*earlier, *after], named)
        self.values.update(zip(node.outputs, copy.outputs, strict=True))
        return copy

    def value(self, old: Value) -> Value:
        views = []
        while old not in self.values and isinstance(old.op, View):
            views.append(old)
            (old,) = old.inputs
        new = self.values[old]
        for view in reversed(views):
            new = self.values[view] = view.node.with_inputs([new], ()).output
        return new

    def forget_views(self) -> None:
        """Let the tensors beneath them be replaced."""
        self.values = {old: new for old, new in self.values.items() if not isinstance(old.op, View)}


def beneath_views(value: Value) -> Value:
    while isinstance(value.op, View):
        (value,) = value.inputs
    return value
