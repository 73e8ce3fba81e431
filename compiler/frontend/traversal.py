"""Walks over a source model's nodes, which every front end needs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from npulab.compiler.graph.order import a_cycle, topological_order
from npulab.simulator.errors import InputError, some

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


def acyclic_order(predecessors: Sequence[Collection[int]], name_of: Callable[[int], str]) -> list[int]:
    """Return a topological order of numbered nodes, or refuse the graph with the names on one of its cycles."""
    order = topological_order(predecessors)
    if len(order) < len(predecessors):
        cycle = (repr(name_of(node)) for node in a_cycle(predecessors, order))
        raise InputError(f"the graph has a cycle through {some(cycle, ' -> ')}")
    return order
