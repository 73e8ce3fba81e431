"""Lets the kernels around a rank's experts know how many rows they have, in buffers that are planned for the most."""

from collections.abc import Mapping

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.collectives import AllToAllV, Communication
from npulab.compiler.ops.experts import MoePermuteOwn, MoeUnpermute, OnHeldRows
from npulab.compiler.ops.views import View
from npulab.compiler.passes.rewrite import is_pure, rebuild
from npulab.simulator.program.work import OpClass


def count_held_rows(graph: Graph) -> Graph:
    """`graph`, in which each vector kernel on such rows takes their counts. It needs the final kernels and casts."""
    if not (counts := _counts(graph)):
        return graph
    copies: dict[Value, Value] = {}

    def counted(node: Node, copy: Node) -> Node:
        if (read := _ragged_input(node, counts)) and _needs_counts(node):
            ragged = tuple(at for at, value in enumerate((*node.inputs, *node.outputs)) if value in counts)
            inputs, types = (*copy.inputs, copies[counts[read]]), [value.type for value in node.outputs]
            copy = Node(OnHeldRows(node.op, node.absent, ragged), inputs, types)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
        return copy

    return rebuild(graph, counted)


def _counts(graph: Graph) -> dict[Value, Value]:
    """For each value that has room for more rows than it may hold, the counts that add up to those it does."""
    counts: dict[Value, Value] = {}
    for node in graph.nodes:
        match node.op:
            case AllToAllV(rows=rows):
                counts |= {node.output: node.inputs[2]} if rows > node.inputs[0].shape[0] else {}
            case MoePermuteOwn():
                counts[node.output] = node.outputs[2]
            case op if not isinstance(op, MoeUnpermute) and (read := _ragged_input(node, counts)):
                by_row = (value for value in node.outputs if value.type.rank <= 2 and value.shape[:1] == read.shape[:1])
                counts |= dict.fromkeys(by_row, counts[read])
    return counts


def _ragged_input(node: Node, counts: Mapping[Value, Value]) -> Value | None:
    return next(filter(counts.__contains__, node.inputs), None)


def _needs_counts(node: Node) -> bool:
    """The experts' products and exchanges have them already."""
    return is_pure(node) and not isinstance(node.op, View | Communication) and node.op.op_class is not OpClass.MATMUL
