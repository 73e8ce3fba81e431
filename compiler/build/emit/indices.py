"""Which values are used as indices, so that made-up inputs can be kept in range."""

from collections.abc import Mapping, Sequence

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.steered import Steered
from npulab.compiler.ops.storage import Copy
from npulab.compiler.ops.turns import Turns
from npulab.compiler.ops.views import View
from npulab.simulator.program.work import OpClass

_KEEP_VALUES = (OpClass.COPY, OpClass.TRANSPOSE, OpClass.CAST, OpClass.INDEX)


def index_limits(graph: Graph) -> Mapping[Value, int]:
    """The shortest table that each value indexes, itself or through ops that only move or cast it."""
    limits: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        inside = _in_bodies(node.op) if isinstance(node.op, Steered | Turns) else {}
        for position, value in enumerate(node.inputs):
            direct = node.op.index_limit(node, position) or inside.get(position)
            found = [direct] if direct else [limits.get(result) for result in _carriers(node, position)]
            if known := [limit for limit in (*found, limits.get(value)) if limit]:
                limits[value] = min(known)
    return limits


def _in_bodies(op: Steered | Turns) -> dict[int, int]:
    """The limits that a node's bodies put on its inputs, by position."""
    found: dict[int, int] = {}
    feeds = op.feeds if isinstance(op, Steered) else [callee.reads for callee in op.callees]
    for body, feed in zip(op.subgraphs.values(), feeds, strict=True):
        limits = index_limits(body)
        for value, position in zip(body.inputs, feed, strict=True):
            if value in limits:
                found[position] = min(limits[value], found.get(position, limits[value]))
    return found


def _carriers(node: Node, position: int) -> Sequence[Value]:
    """The outputs that hold the elements of that input."""
    if isinstance(node.op, Copy):
        return [node.outputs[position]]
    return node.outputs if isinstance(node.op, View) or node.op.op_class in _KEEP_VALUES else ()
