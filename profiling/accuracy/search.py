"""Finds few nodes whose keeping restores the tolerance. Each question put to `holds` costs a run of the model."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

from npulab.profiling.accuracy.entries import entry, grouped_entries

T = TypeVar("T")


def smallest_keep_list(kernels: Sequence[Sequence[str]], holds: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """A keep-list that `holds` and from which no entry can be dropped, or None if even keeping all is not enough.

    `kernels` lists the nodes in each kernel, the likeliest kernel first.
    """

    def holds_with(kept: Sequence[Sequence[str]]) -> bool:
        return holds(list(map(entry, _nodes_in(kept))))

    count = 1
    while not holds_with(kernels[:count]):
        if not holds_with(kernels):
            return None
        count *= 2
    nodes = _nodes_in(_pruned(list(kernels[:count]), holds_with))
    grouped = grouped_entries(nodes, _nodes_in(kernels))
    return _pruned(grouped if holds(grouped) else list(map(entry, nodes)), holds)


def _nodes_in(kernels: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(kernels)))


def _pruned(kept: list[T], holds: Callable[[Sequence[T]], bool]) -> list[T]:
    """Drop ever shorter chunks, the least likely first.

    Errors may cancel, so dropping one entry can make another needless. Single ones are tried until none goes.
    """
    chunk = max(len(kept) // 2, 1)
    while True:
        before = len(kept)
        for end in range(before, 0, -chunk):
            without = kept[: max(end - chunk, 0)] + kept[end:]
            if holds(without):
                kept = without
        if chunk == 1 and len(kept) == before:
            return kept
        chunk = max(chunk // 2, 1)
