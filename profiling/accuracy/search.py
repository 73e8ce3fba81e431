"""Finds few nodes whose keeping restores the tolerance. Each question put to `holds` costs a run of the model."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

Holds: TypeAlias = Callable[[frozenset[str]], bool]


def smallest_keep_list(suspects: Sequence[str], holds: Holds) -> list[str] | None:
    """`suspects` has the likeliest first. No entry of the result can be dropped; None if even all are not enough."""
    count = 1
    while not holds(frozenset(suspects[:count])):
        if count >= len(suspects) or not holds(frozenset(suspects)):
            return None
        count *= 2
    return _pruned(list(suspects[:count]), holds)


def _pruned(kept: list[str], holds: Holds) -> list[str]:
    """Drop ever shorter stretches, the least likely first.

    Errors may cancel, so dropping one entry can make another needless. Single ones are tried until none goes.
    """
    stretch = max(len(kept) // 2, 1)
    while True:
        before = len(kept)
        for end in range(before, 0, -stretch):
            without = kept[: max(end - stretch, 0)] + kept[end:]
            if holds(frozenset(without)):
                kept = without
        if stretch == 1 and len(kept) == before:
            return kept
        stretch = max(stretch // 2, 1)
