"""Event insertion: the waits that make every stream keep the order that its entries need."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from npulab.compiler.build.marks import Entry, MarkedPlan

Clock: TypeAlias = tuple[int, ...]
"""For each stream, the position of its last entry that is sure to have ended; -1 if there is none."""


@dataclass(frozen=True)
class Schedule:
    plan: MarkedPlan
    position: Mapping[Entry, int]
    waits: Mapping[Entry, Sequence[Entry]]
    """For each entry, those on other streams that it waits for, each through an event of its own."""
    clock: Mapping[Entry, Clock]
    """What has ended, under every timing, when an entry starts."""

    @property
    def streams(self) -> int:
        return len(self.clock[self.plan.order[0]])

    @property
    def events(self) -> int:
        return sum(map(len, self.waits.values()))


def insert_events(plan: MarkedPlan, *, minimal: bool = True) -> Schedule:
    """With `minimal`, keep no event that others imply. Without it, drop only those that GraphEngine drops."""
    streams = 1 + max(plan.stream.values())
    position = {entry: index for index, entry in enumerate(plan.order)}
    waits: dict[Entry, list[Entry]] = {}
    clock: dict[Entry, Clock] = {}
    known = [[-1] * streams for _ in range(streams)]
    signalled: set[tuple[Entry, int]] = set()
    for entry in plan.order:
        own = plan.stream[entry]
        waits[entry] = []
        for need in _latest_on_each_stream(plan.needs[entry], plan.stream, position.__getitem__):
            source = plan.stream[need]
            implied = known[own][source] >= position[need] if minimal else (need, own) in signalled
            if source != own and not implied:
                waits[entry].append(need)
                signalled.add((need, own))
                known[own] = list(map(max, known[own], clock[need]))
                known[own][source] = max(known[own][source], position[need])
        clock[entry] = tuple(known[own])
        known[own][own] = position[entry]
    return Schedule(plan, position, waits, clock)


def _latest_on_each_stream(
    needs: Iterable[Entry], stream: Mapping[Entry, int], position: Callable[[Entry], int]
) -> list[Entry]:
    """Latest first, since only a later entry can imply an earlier one."""
    latest = {stream[need]: need for need in sorted(needs, key=position)}
    return sorted(latest.values(), key=position, reverse=True)
