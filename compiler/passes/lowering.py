"""Replaces each composite op by its parts."""

from collections.abc import Sequence

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.composite import Composite
from npulab.compiler.passes.rewrite import rebuild


def lower_composites(graph: Graph) -> Graph:
    def lowered(_: Node, copy: Node) -> Node | Sequence[Value]:
        return copy.op.parts(copy) if isinstance(copy.op, Composite) else copy

    return rebuild(graph, lowered) if any(isinstance(node.op, Composite) for node in graph.nodes) else graph
