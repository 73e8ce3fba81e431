"""Groups of nodes with one result."""

import heapq
from collections.abc import Callable, Collection, Iterable

from npulab.compiler.graph import Node, Value
from npulab.compiler.ops.fused import MAX_OPS
from npulab.compiler.passes.rewrite import Uses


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
