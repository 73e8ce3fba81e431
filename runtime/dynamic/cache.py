"""A caching allocator for one stream. Its region grows as far as it must, and nothing is given back during a run."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from npulab.runtime.dynamic.queues import Clock, Ticket


@dataclass(eq=False)
class Lease:
    """Bytes that are held for as long as any tensor refers to the lease. With no cache, they outlive the run."""

    cache: "Cache | None" = None
    offset: int = 0
    size: int = 0
    written: Ticket | None = None
    uses: Clock = field(default_factory=Counter)
    """The last task on each stream that touches the bytes."""

    def __del__(self) -> None:
        if self.cache and self.size:
            self.cache.give_back(self.offset, self.size, self.uses)


class Cache:
    def __init__(self, stream: int, grow: Callable[[int], None]) -> None:
        self._stream, self._grow = stream, grow
        self.size = self.leased = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        """The free runs: as (size, start) in order, by their starts, and by their ends."""
        self._parked: defaultdict[int, list[tuple[int, int, int, Clock]]] = defaultdict(list)
        """What has been given back while another stream may still be using it, by that stream."""

    def take(self, size: int, clock: Clock) -> Lease:
        """Lease the smallest free run that will do. `clock` says what has ended when its bytes are first written."""
        if not size:
            return Lease(self)
        self._reclaim(clock)
        if (best := bisect_left(self._by_size, (size, 0))) < len(self._by_size):
            start = self._by_size[best][1]
        else:
            start = self._start_of.get(self.size, self.size)
            self._grow(start + size)
            self._free(self.size, start + size - self.size)
            self.size = start + size
        if spare := self._remove(start) - size:
            self._free(start + size, spare)
        self.leased += size
        return Lease(self, start, size)

    def give_back(self, start: int, size: int, uses: Clock) -> None:
        self.leased -= size
        self._release(start, size, uses, Counter())

    def _release(self, start: int, size: int, uses: Clock, clock: Clock) -> None:
        """Free bytes, or park them while another stream uses them. The cache's own stream needs no such wait."""
        for stream, count in uses.items():
            if stream != self._stream and count > clock[stream]:
                heapq.heappush(self._parked[stream], (count, start, size, uses))
                return
        self._free(start, size)

    def _reclaim(self, clock: Clock) -> None:
        for stream, parked in list(self._parked.items()):
            while parked and parked[0][0] <= clock[stream]:
                self._release(*heapq.heappop(parked)[1:], clock)

    def _free(self, start: int, size: int) -> None:
        if start + size in self._size_at:
            size += self._remove(start + size)
        if start in self._start_of:
            start = self._start_of[start]
            size += self._remove(start)
        insort(self._by_size, (size, start))
        self._size_at[start], self._start_of[start + size] = size, start

    def _remove(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_of[start + size], self._by_size[bisect_left(self._by_size, (size, start))]
        return size
