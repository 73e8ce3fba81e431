"""Packings that hold under any schedule of the jobs, given some more edges.

Memory is packed as if one stream ran the jobs in some order. Each reuse of bytes then becomes an edge, so that any
schedule of the jobs with those edges can keep that packing. Reuse is delayed for as long as the limit allows, which
leaves the streams free to run ahead.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from functools import cached_property

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.memory.lifetimes import Buffer
from npulab.compiler.build.memory.packing import ByteRequest, Packing, pack, peak_load
from npulab.compiler.options import MemoryPolicy

MAX_DELAY = 256
"""How many positions a reuse may be delayed. Streams gain little from more, and packing gets harder."""
LOADS = (1.0, 0.9, 0.75, 0.5)
"""The shares of the room between an order's peak and the limit that delays may fill. No packing is perfect."""


class SerialOrder:
    """Buffers as they live when one stream runs the jobs in `order`."""

    def __init__(self, order: Sequence[Job], buffers: Sequence[Buffer]) -> None:
        position = {job: index for index, job in enumerate(order)}
        lives = {
            buffer: (min(map(position.__getitem__, buffer.writers)), max(map(position.__getitem__, buffer.users)))
            for buffer in buffers
        }
        self.order = order
        self.buffers = sorted(buffers, key=lambda buffer: lives[buffer][0])
        self.requests = [ByteRequest.on_one_stream(buffer.size, *lives[buffer]) for buffer in self.buffers]

    @cached_property
    def peak(self) -> int:
        return peak_load(self.requests)

    def pack(self, size: int, effort: int) -> Packing:
        """A packing with reuse delayed as far as still fits in `size`."""
        for share in LOADS if self.peak < size else ():
            packing = pack(self._prolonged(self.peak + share * (size - self.peak)), MemoryPolicy.PACKED, 0, enough=size)
            if packing.size <= size:
                return packing
        return pack(self.requests, MemoryPolicy.PACKED, effort, enough=size)

    def _prolonged(self, load: float) -> list[ByteRequest]:
        """The requests, each prolonged until its bytes are needed to stay under `load`. The longest idle go first."""
        requests, held = list(self.requests), 0
        by_end = deque(sorted(range(len(requests)), key=lambda index: requests[index].last))

        def release(position: int) -> int:
            old = requests[index := by_end.popleft()]
            requests[index] = ByteRequest.on_one_stream(old.size, old.first, min(position - 1, old.last + MAX_DELAY))
            return old.size

        for new in self.requests:
            held += new.size
            while held > load and by_end and requests[by_end[0]].last < new.first:
                held -= release(new.first)
        while by_end:
            release(len(self.order))
        return requests


def with_reuse_edges(jobs: Jobs, serial: SerialOrder, packing: Packing) -> dict[Job, tuple[Job, ...]]:
    """Each job's needs, with a buffer's writers placed after all users of the last buffers in its bytes."""
    needs = {job: dict.fromkeys(jobs.needs[job]) for job in jobs.order}
    starts = [0]
    tenants: list[Buffer | None] = [None]
    for buffer, start in zip(serial.buffers, packing.offsets, strict=True):
        first, end = bisect_right(starts, start) - 1, start + buffer.size
        last, beyond = bisect_left(starts, end), bisect_right(starts, end)
        earlier = dict.fromkeys(user for tenant in tenants[first:last] if tenant for user in tenant.users)
        for writer in buffer.writers:
            needs[writer] |= earlier
        kept = bisect_left(starts, start)
        starts[kept:beyond], tenants[kept:beyond] = [start, end], [buffer, tenants[beyond - 1]]
    return {job: tuple(earlier) for job, earlier in needs.items()}
