"""Keeps every kernel on its own side of the ops that clear and read the overflow flag."""

from npulab.compiler.graph import Graph, Node
from npulab.compiler.ops.status import OverflowAccess
from npulab.compiler.ops.storage import Source
from npulab.compiler.ops.views import View
from npulab.compiler.passes.rewrite import rebuild


def order_around_overflow_ops(graph: Graph) -> Graph:
    """Such ops cut the graph's order into stretches. Only the first and last nodes of each need a control edge."""
    if not any(isinstance(node.op, OverflowAccess) for node in graph.nodes):
        return graph
    opening: list[Node] = []
    stretch: dict[Node, bool] = {}
    """The nodes since the last such op, and whether each is still unread."""

    def ordered(_: Node, copy: Node) -> Node:
        if isinstance(copy.op, OverflowAccess):
            last = [node for node, is_unread in stretch.items() if is_unread]
            opening[:] = [_following(copy, last or opening)]
            stretch.clear()
            return opening[0]
        producers = [value.node for value in copy.inputs if value.node in stretch]
        is_known = bool(copy.outputs) and all(value.weight for value in copy.outputs)
        if is_known or (isinstance(copy.op, Source | View) and not producers):
            return copy
        node = copy if producers else _following(copy, opening)
        stretch.update(dict.fromkeys(producers, False) | {node: True})
        return node

    return rebuild(graph, ordered)


def _following(node: Node, earlier: list[Node]) -> Node:
    return node.with_inputs(node.inputs, list(dict.fromkeys([*node.after, *earlier])))
