"""Event insertion: the waits that make every stream keep the order that its entries need."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from npulab.compiler.build.schedule.marks import Entry, MarkedPlan
from npulab.simulator.program.tensors import Array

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
        return self.plan.streams

    @property
    def events(self) -> int:
        """How many waits there are. Several of them may come to share an id."""
        return sum(map(len, self.waits.values()))


class _Clocks(Mapping[Entry, Clock]):
    """A stream learns of others only when it waits, so the entries between two waits share one vector."""

    def __init__(self) -> None:
        self.parts: dict[Entry, tuple[Array, int, int]] = {}
        """For each entry: the shared vector, its stream, and the position of the entry before it there."""

    def __getitem__(self, entry: Entry) -> Clock:
        shared, stream, previous = self.parts[entry]
        clock = shared.tolist()
        clock[stream] = previous
        return tuple(clock)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def insert_events(plan: MarkedPlan, *, minimal: bool = True) -> Schedule:
    """Add the events that order `plan` across its streams.

    With `minimal`, keep no event that others imply. Without it, drop only those that GraphEngine drops.
    """
    position = {entry: index for index, entry in enumerate(plan.order)}
    waits: dict[Entry, list[Entry]] = {}
    clocks = _Clocks()
    known = [np.full(plan.streams, -1, np.int32)] * plan.streams
    last = [-1] * plan.streams
    signalled: set[tuple[Entry, int]] = set()
    for entry in plan.order:
        own = plan.stream[entry]
        waits[entry] = []
        foreign = [need for need in plan.needs[entry] if plan.stream[need] != own]
        for need in _latest_on_each_stream(foreign, plan.stream, position.__getitem__) if foreign else ():
            learnt, source, _ = clocks.parts[need]
            implied = known[own][source] >= position[need] if minimal else (need, own) in signalled
            if not implied:
                waits[entry].append(need)
                signalled.add((need, own))
                known[own] = np.maximum(known[own], learnt)
                known[own][source] = max(known[own][source], position[need])
        clocks.parts[entry] = known[own], own, last[own]
        last[own] = position[entry]
    return Schedule(plan, position, waits, clocks)


def _latest_on_each_stream(
    needs: Iterable[Entry], stream: Mapping[Entry, int], position: Callable[[Entry], int]
) -> list[Entry]:
    """The latest of `needs` on each stream, latest first, since only a later entry can imply an earlier one."""
    latest = {stream[need]: need for need in sorted(needs, key=position)}
    return sorted(latest.values(), key=position, reverse=True)
