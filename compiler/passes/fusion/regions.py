"""Groups of nodes with one result, and the kernel that stands for such a group."""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence

from npulab.compiler import ops
from npulab.compiler.graph import Node, Value
from npulab.compiler.ops.activations import Unary, UnaryGrad
from npulab.compiler.ops.arithmetic import Arithmetic, Pow
from npulab.compiler.ops.fused import Fused
from npulab.compiler.ops.logic import Predicate, Where
from npulab.compiler.passes.rewrite import Uses
from npulab.simulator.work import Engine, OpClass

MAX_OPS = 16
"""A core's buffer holds a tile of every live intermediate, so a kernel cannot grow without end."""


def engine_of(node: Node) -> Engine:
    return node.op.engine([value.type for value in (*node.inputs, *node.outputs)])


def is_elementwise(node: Node) -> bool:
    """A cast would fix a dtype that the precision mode has yet to choose, and a custom op states its own work."""
    return (
        isinstance(node.op, Unary | UnaryGrad | Arithmetic | Pow | Predicate | Where)
        and type(node.op).__module__.startswith(ops.__name__)
        and node.op.op_class is OpClass.ELEMENTWISE
        and len(node.outputs) == 1
        and not (node.absent or node.op.has_effect)
        and engine_of(node) is Engine.VECTOR
    )


def grow(region: Collection[Node], start: Iterable[Value], admits: Callable[[Node], bool], uses: Uses) -> set[Node]:
    """`region` with the producers of `start`, and theirs in turn, that serve nothing else. So it can close no cycle."""
    grown = set(region)
    # Latest first, so that all of a node's readers are decided before it is.
    pending = sorted({(-value.node.serial, value.node) for value in start})
    seen = grown.union(node for _, node in pending)
    while pending and len(grown) < MAX_OPS:
        _, node = heapq.heappop(pending)
        if admits(node) and uses.is_movable(node) and uses.serves_only(node, grown):
            grown.add(node)
            for earlier in {value.node for value in node.inputs} - seen:
                seen.add(earlier)
                heapq.heappush(pending, (-earlier.serial, earlier))
    return grown


def operands_of(region: Collection[Node]) -> list[Value]:
    """What a region reads from outside, in the order of first use."""
    read = (value for node in _in_order(region) for value in node.inputs)
    return list(dict.fromkeys(value for value in read if value.node not in region))


def as_kernel(kind: type[Fused], region: Collection[Node], first: Sequence[Value] = ()) -> Value:
    """One node that computes the region's last. Its inputs start with `first`."""
    nodes = _in_order(region)
    inputs = [*first, *(value for value in operands_of(region) if value not in first)]
    position = {value: index for index, value in enumerate([*inputs, *(node.output for node in nodes)])}
    reads = [tuple(position[value] for value in node.inputs) for node in nodes]
    if nodes[0].inputs == tuple(first):  # even if one value fills two of them
        reads[0] = tuple(range(len(first)))
    return kind(tuple(node.op for node in nodes), tuple(reads))(*inputs)


def _in_order(region: Collection[Node]) -> list[Node]:
    return sorted(region, key=lambda node: node.serial)
