"""Lets several events, or several notifies, share an id.

An id may be used again only where its last wait happens before both its next record, which could otherwise be lost,
and the start of its next wait, which could otherwise take the earlier record.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npulab.compiler.build.schedule.physical.bundles import HOST_NOTIFIES, Ids
from npulab.simulator.program.tasks import Record, Signal, Task, Wait
from npulab.simulator.program.tensors import Array

_NEVER = np.iinfo(np.int32).max


class _Place(NamedTuple):
    stream: int
    position: int


class _Use(NamedTuple):
    signal: Signal
    record: _Place
    wait: _Place
    ended: Array
    """How many tasks of each stream have surely ended before both the record and the start of the wait."""


def recycle(streams: Sequence[Sequence[Task]]) -> tuple[list[list[Task]], Ids]:
    """`streams`, in which each signal has an id of its own, with fewer ids."""
    renumbered, ids = [list(stream) for stream in streams], Ids()
    stocks = {signal: _Stock(len(streams)) for signal in Signal}
    for use in _uses(streams):
        number = stocks[use.signal].take(use)
        if number is None:
            number = ids.take(use.signal)
        stocks[use.signal].give_back(number, use.wait)
        for stream, position in (use.record, use.wait):
            task = streams[stream][position]
            assert isinstance(task, Record | Wait)
            renumbered[stream][position] = replace(task, id=number)
    return renumbered, ids


class _Stock:
    """The ids that have been used, by the stream of their last wait and in its order."""

    def __init__(self, streams: int) -> None:
        self._waited: list[deque[tuple[int, int]]] = [deque() for _ in range(streams)]
        self._oldest = np.full(streams, _NEVER)
        # In the next step a stream's first task follows nothing but that stream, so an id that it awaits stays there.
        self._opening: dict[int, tuple[int, int]] = {}

    def take(self, use: _Use) -> int | None:
        own = use.wait.stream
        position, number = self._opening.get(own, (_NEVER, 0))
        if position < use.ended[own]:
            return number
        free = self._oldest < use.ended
        source = own if free[own] else int(free.argmax())
        if not free[source]:
            return None
        waited = self._waited[source]
        _, number = waited.popleft()
        self._oldest[source] = waited[0][0] if waited else _NEVER
        return number

    def give_back(self, number: int, wait: _Place) -> None:
        stream, position = wait
        if position == 0 or (stream in self._opening and self._opening[stream][1] == number):
            self._opening[stream] = position, number
        else:
            self._waited[stream].append((position, number))
            self._oldest[stream] = self._waited[stream][0][0]


def _uses(streams: Sequence[Sequence[Task]]) -> Iterator[_Use]:
    """Each record with its wait, in an order in which the waits could end."""
    clocks = np.zeros((len(streams), len(streams)), np.int32)
    recorded: dict[tuple[Signal, int], tuple[_Place, Array]] = {}
    sleeping: dict[tuple[Signal, int], _Place] = {}
    runnable = deque(_Place(stream, 0) for stream in range(len(streams)))
    while runnable:
        stream, resumed = runnable.popleft()
        clock = clocks[stream]
        for position in range(resumed, len(streams[stream])):
            task = streams[stream][position]
            if not isinstance(task, Record | Wait) or (task.signal is Signal.NOTIFY and task.id in HOST_NOTIFIES):
                continue
            if task.id < 0:  # it belongs to a branch or loop
                continue
            key, here = (task.signal, task.id), _Place(stream, position)
            clock[stream] = position
            if isinstance(task, Record):
                recorded[key] = here, clock.copy()
                if key in sleeping:
                    runnable.append(sleeping.pop(key))
            elif key in recorded:
                record, learnt = recorded.pop(key)
                yield _Use(task.signal, record, here, np.minimum(clock, learnt))
                np.maximum(clock, learnt, out=clock)
            else:
                sleeping[key] = here
                break
