"""Gives buffers their offsets. Two may share bytes only if one precedes the other under every timing."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate

import numpy as np

from npulab.compiler.build.lifetimes import Buffer
from npulab.compiler.options import MemoryPolicy
from npulab.simulator.tensors import Array

# Placing by size looks at every pair of buffers that may be live together. This allowance keeps that linear.
FREE_PAIRS = 4_000_000
PAIRS_PER_BUFFER = 64
LARGEST_ARENA = 1 << 62


@dataclass(frozen=True)
class Packing:
    offsets: Sequence[int]
    size: int


def pack(buffers: Sequence[Buffer], policy: MemoryPolicy, bound: int) -> Packing:
    """The smallest of the policy's plans. One that meets `bound` ends the search."""
    *offsets, total = accumulate((buffer.size for buffer in buffers), initial=0)
    best = Packing(offsets, total)
    for packing in _plans(buffers, policy, total) if total > bound else ():
        best = min(best, packing, key=lambda plan: plan.size)
        if best.size <= bound:
            break
    return best


def _plans(buffers: Sequence[Buffer], policy: MemoryPolicy, total: int) -> Iterator[Packing]:
    if policy is MemoryPolicy.UNSHARED:
        return
    yield reuse_blocks(buffers, size_class=lambda buffer: buffer.size)
    yield reuse_blocks(buffers, size_class=lambda buffer: None)
    if policy is MemoryPolicy.PACKED and total < LARGEST_ARENA and (conflicts := _conflicts(buffers)):
        sizes = np.array([buffer.size for buffer in buffers])
        spans = np.array([buffer.last - buffer.first + 1.0 for buffer in buffers])
        for priority in (sizes, sizes * spans, spans, np.zeros(len(buffers))):
            yield place_in_gaps(sizes, conflicts, np.argsort(-priority, kind="stable"))


def reuse_blocks(buffers: Sequence[Buffer], size_class: Callable[[Buffer], Hashable]) -> Packing:
    """GraphEngine's way: a buffer takes a whole free block of its class, from its own stream if it can."""
    sizes: list[int] = []
    blocks: list[int] = []
    in_use: list[tuple[int, int]] = []
    free: defaultdict[Hashable, defaultdict[int, deque[int]]] = defaultdict(lambda: defaultdict(deque))
    for index, buffer in enumerate(buffers):
        while in_use and in_use[0][0] < buffer.first:
            _, ended = heappop(in_use)
            done = buffers[ended].done
            free[size_class(buffers[ended])][done.index(max(done))].append(ended)
        by_stream = sorted(free[size_class(buffer)].items(), key=lambda item: item[0] != buffer.stream)
        queue = next((queue for _, queue in by_stream if queue and buffers[queue[0]].precedes(buffer)), None)
        if queue is None:
            blocks.append(len(sizes))
            sizes.append(0)
        else:
            blocks.append(blocks[queue.popleft()])
        sizes[blocks[-1]] = max(sizes[blocks[-1]], buffer.size)
        heappush(in_use, (buffer.last, index))
    *starts, total = accumulate(sizes, initial=0)
    return Packing([starts[block] for block in blocks], total)


def place_in_gaps(sizes: Array, conflicts: Sequence[Array], order: Array) -> Packing:
    """Put each buffer, in `order`, at the lowest offset that is clear of the placed ones that it conflicts with."""
    starts, ends = np.zeros_like(sizes), np.zeros_like(sizes)
    for index in order:
        others = conflicts[index][starts[conflicts[index]].argsort()]  # one not yet placed is empty, at 0
        floors = np.concatenate(([0], np.maximum.accumulate(ends[others])))
        fits = np.append(starts[others] - floors[:-1] >= sizes[index], True)
        starts[index] = floors[fits.argmax()]
        ends[index] = starts[index] + sizes[index]
    return Packing(starts.tolist(), int(ends.max()))


def _conflicts(buffers: Sequence[Buffer]) -> list[Array] | None:
    """For each buffer, those that it may not share bytes with; None if there are too many pairs to look at."""
    count = len(buffers)
    born, done = np.array([buffer.born for buffer in buffers]).T, np.array([buffer.done for buffer in buffers]).T
    # From its horizon on, every buffer is born after this one is done.
    surely_ended = np.minimum.accumulate(born[:, ::-1], axis=1)[:, ::-1]
    horizon = np.max([np.searchsorted(ended, used) for ended, used in zip(surely_ended, done, strict=True)], axis=0)
    suspects = np.maximum(horizon - np.arange(count) - 1, 0)
    if suspects.sum() > FREE_PAIRS + PAIRS_PER_BUFFER * count:
        return None
    earlier = np.repeat(np.arange(count), suspects)
    later = earlier + 1 + np.arange(len(earlier)) - np.repeat(suspects.cumsum() - suspects, suspects)
    clash = np.any([used[earlier] > ended[later] for used, ended in zip(done, born, strict=True)], axis=0)
    one, other = np.concatenate([earlier[clash], later[clash]]), np.concatenate([later[clash], earlier[clash]])
    return np.split(other[one.argsort(kind="stable")], np.bincount(one, minlength=count).cumsum()[:-1])
