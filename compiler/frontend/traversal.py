"""Puts a source model's nodes in order, and refuses a cycle."""

from collections.abc import Callable, Collection, Sequence

from npulab.compiler.graph.order import a_cycle, topological_order
from npulab.simulator.errors import InputError, some


def acyclic_order(predecessors: Sequence[Collection[int]], name_of: Callable[[int], str]) -> list[int]:
    """Return a topological order of numbered nodes, or refuse the graph with the names on one of its cycles."""
    order = topological_order(predecessors)
    if len(order) < len(predecessors):
        cycle = (repr(name_of(node)) for node in a_cycle(predecessors, order))
        raise InputError(f"the graph has a cycle through {some(cycle, ' -> ')}")
    return order
