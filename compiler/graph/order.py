"""Walks over any directed graph: what can be reached, and a topological order."""

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """Return `starts`, and all that `following` leads to from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(following(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def topological_order(predecessors: Sequence[Collection[int]]) -> list[int]:
    """The items in a topological order.

    Among the items that are ready, the lowest-numbered goes first. Those on a cycle, or after one, are left out.
    """
    successors: list[list[int]] = [[] for _ in predecessors]
    for item, earlier in enumerate(predecessors):
        for predecessor in earlier:
            successors[predecessor].append(item)
    blockers = [len(earlier) for earlier in predecessors]
    ready = [item for item, count in enumerate(blockers) if not count]
    order = []
    while ready:
        item = heapq.heappop(ready)
        order.append(item)
        for successor in successors[item]:
            blockers[successor] -= 1
            if not blockers[successor]:
                heapq.heappush(ready, successor)
    return order


def a_cycle(predecessors: Sequence[Collection[int]], ordered: Collection[int]) -> list[int]:
    """One of the cycles that kept `topological_order` from ordering every item."""
    stuck = set(range(len(predecessors))).difference(ordered)
    path: dict[int, int] = {}
    item = min(stuck)
    while item not in path:
        path[item] = len(path)
        item = min(stuck.intersection(predecessors[item]))
    return list(path)[path[item] :][::-1]
