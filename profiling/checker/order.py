"""Happens-before, by running the streams symbolically with a vector clock each."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npulab.profiling.checker.rows import Rows
from npulab.simulator.program.tensors import Array
from npulab.simulator.trace.rows import RECORDS, WAITS


@dataclass(frozen=True)
class Order:
    rows: Rows
    sequence: Sequence[int]
    """The rows that can run, in one order that they could run in."""
    clocks: Sequence[Array | None]
    """For each row, how far along each other lane has surely ended when it starts (for a wait, when it ends)."""
    released_by: Mapping[int, int]
    """The record that each wait takes."""
    stalled: Sequence[int]
    """The row at which each lane that cannot finish stops."""

    def ran(self, row: int) -> bool:
        return self.clocks[row] is not None

    def before(self, earlier: int, later: int) -> bool:
        """Whether `earlier` ends before `later` starts, under every timing."""
        lane, position = self.rows.lane[earlier], self.rows.position[earlier]
        if lane == self.rows.lane[later]:
            return position < self.rows.position[later]
        clock = self.clocks[later]
        return clock is not None and bool(clock[lane] >= position)


def derive_order(rows: Rows, assumed: Mapping[int, Sequence[int]] | None = None) -> Order:
    """The order that streams and waits impose on `rows`.

    `assumed` gives rows that a row is taken to wait for, to see what would remain once those waits were added.
    """
    return _Run(rows, assumed or {}).to_the_end()


class _Run:
    def __init__(self, rows: Rows, assumed: Mapping[int, Sequence[int]]) -> None:
        self._rows = rows
        self._assumed = assumed
        lanes = len(rows.lanes)
        self._clock = [np.zeros(lanes, np.int32)] * lanes  # never changed in place, so rows can share them
        self._next = [0] * lanes
        self._runnable = deque(range(lanes))
        self._sleeping: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._pending: defaultdict[int | None, deque[int]] = defaultdict(deque)
        self._arrived: defaultdict[Hashable, dict[int, int]] = defaultdict(dict)
        self._gathered: dict[Hashable, Array] = {}
        self._clocks: list[Array | None] = [None] * len(rows.kind)
        self._sequence: list[int] = []
        self._released_by: dict[int, int] = {}

    def to_the_end(self) -> Order:
        while self._runnable:
            self._advance(self._runnable.popleft())
        stalled = [lane[next] for lane, next in zip(self._rows.lanes, self._next, strict=True) if next < len(lane)]
        return Order(self._rows, self._sequence, self._clocks, self._released_by, stalled)

    def _advance(self, lane: int) -> None:
        rows, queue = self._rows, self._rows.lanes[lane]
        while self._next[lane] < len(queue):
            row = queue[self._next[lane]]
            if obstacle := self._obstacle(row, lane):
                self._sleeping[obstacle].append(lane)
                return
            self._clocks[row] = self._clock[lane]
            self._sequence.append(row)
            self._next[lane] += 1
            if rows.kind[row] in RECORDS:
                self._pending[rows.sync_id[row]].append(row)
                self._wake(("signal", rows.sync_id[row]))
            if self._assumed:
                self._wake(("row", row))

    def _obstacle(self, row: int, lane: int) -> Hashable:
        """What `row` still waits for. If that is nothing, the lane learns what its releasers knew."""
        rows = self._rows
        for earlier in self._assumed.get(row, ()):
            if self._clocks[earlier] is None:
                return "row", earlier
            self._learn(lane, earlier)
        if rows.kind[row] in WAITS and not rows.awaits_stand_in(row):
            if not (pending := self._pending[rows.sync_id[row]]):
                return "signal", rows.sync_id[row]
            self._released_by[row] = record = pending.popleft()
            self._learn(lane, record)
        elif (meeting := rows.meeting.get(row)) is not None:
            if meeting not in self._gathered and not self._arrive(row, meeting):
                return "meeting", meeting
            self._clock[lane] = np.maximum(self._clock[lane], self._gathered[meeting])
        return None

    def _learn(self, lane: int, ended: int) -> None:
        known, source = self._clocks[ended], self._rows.lane[ended]
        assert known is not None
        self._clock[lane] = clock = np.maximum(self._clock[lane], known)
        clock[source] = max(clock[source], self._rows.position[ended])

    def _arrive(self, row: int, meeting: Hashable) -> bool:
        """A collective starts when all its ranks have come, so each learns all that any had done before."""
        rows, arrived = self._rows, self._arrived[meeting]
        arrived[rows.rank[row]] = row
        if len(arrived) < len(rows.members[rows.group[row]]):
            return False
        lanes = [rows.lane[peer] for peer in arrived.values()]
        self._gathered[meeting] = joined = np.max([self._clock[lane] for lane in lanes], axis=0)
        joined[lanes] = [rows.position[peer] - 1 for peer in arrived.values()]
        self._wake(("meeting", meeting))
        return True

    def _wake(self, obstacle: Hashable) -> None:
        self._runnable.extend(self._sleeping.pop(obstacle, ()))
