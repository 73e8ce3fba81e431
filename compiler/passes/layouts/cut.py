"""A minimum cut of a hypergraph, with a say in which one where there are several."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

Arcs: TypeAlias = dict[tuple[int, int], int]
"""The capacity from one vertex to another."""
INSIDE, OUTSIDE = range(2)
"""The two vertices that the cut separates."""


class MinimumCuts:
    """Every way to put vertices inside or outside that splits the fewest `nets`, and none of the `rigid` pairs.

    A cut is minimum exactly if no arc that a maximum flow leaves room in runs from inside to outside. So a vertex that
    is still open may go either way, and takes along those that it reaches by such arcs, or that reach it.
    """

    def __init__(self, vertices: int, nets: Sequence[Collection[int]], rigid: Sequence[tuple[int, int]]) -> None:
        from scipy.sparse import csr_array  # slow to import, and a model with no blocked layout never needs it
        from scipy.sparse.csgraph import maximum_flow

        arcs = _arcs(vertices, nets, rigid)
        size = vertices + 2 * len(nets)
        tails, heads = np.array(list(arcs), np.int32).reshape(-1, 2).T
        capacity = csr_array((np.array(list(arcs.values()), np.int32), (tails, heads)), (size, size))
        room = (capacity - maximum_flow(capacity, INSIDE, OUTSIDE).flow) > 0
        self._followers = {True: room.tolil().rows, False: room.T.tolil().rows}
        self._is_inside: dict[int, bool] = {}
        self.settle(INSIDE, inside=True)
        self.settle(OUTSIDE, inside=False)

    def settle(self, vertex: int, *, inside: bool) -> None:
        """Put `vertex` on that side, unless no minimum cut has it there, given those that are settled."""
        pending = [vertex]
        while pending:
            if (reached := pending.pop()) not in self._is_inside:
                self._is_inside[reached] = inside
                pending += self._followers[inside][reached]

    def is_inside(self, settled: int) -> bool:
        return self._is_inside[settled]


def _arcs(vertices: int, nets: Sequence[Collection[int]], rigid: Sequence[tuple[int, int]]) -> Arcs:
    """The flow network. All flow between a net's vertices takes one arc, so the net costs 1 however it splits."""
    unbounded = len(nets) + 1
    arcs: Arcs = {}
    for number, net in enumerate(nets):
        entry = vertices + 2 * number
        arcs[entry, entry + 1] = 1
        for vertex in net:
            arcs[vertex, entry] = arcs[entry + 1, vertex] = unbounded
    for one, other in rigid:
        if one != other:
            arcs[one, other] = arcs[other, one] = unbounded
    return arcs
