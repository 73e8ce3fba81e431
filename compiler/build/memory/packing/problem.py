"""What a packer is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npulab.simulator.program.tensors import Array

# Placing offsets looks at every pair of requests that may be live together. This allowance keeps that linear.
FREE_PAIRS = 4_000_000
PAIRS_PER_REQUEST = 64


@dataclass(frozen=True, eq=False, slots=True)
class ByteRequest:
    """Some bytes, and when they are wanted. A problem lists its requests in the order of their `first`."""

    size: int
    first: int
    last: int
    """The positions in the schedule of its first write and its last use."""
    stream: int
    """The stream of its first write."""
    born: tuple[int, ...]
    """The last position on each stream that has surely ended before it is written."""
    done: tuple[int, ...]
    """The position of its last use on each stream."""

    @classmethod
    def on_one_stream(cls, size: int, first: int, last: int) -> "ByteRequest":
        return cls(size, first, last, 0, (first - 1,), (last,))

    def precedes(self, later: "ByteRequest") -> bool:
        return self.last < later.first and all(map(int.__le__, self.done, later.born))


@dataclass(frozen=True)
class Packing:
    offsets: Sequence[int]
    size: int


def find_conflicts(requests: Sequence[ByteRequest]) -> list[Array] | None:
    """The requests that each may not share bytes with, or None if there are too many pairs to look at."""
    count = len(requests)
    born, done = np.array([each.born for each in requests]).T, np.array([each.done for each in requests]).T
    # From its horizon on, every request is born after this one is done.
    surely_ended = np.minimum.accumulate(born[:, ::-1], axis=1)[:, ::-1]
    horizon = np.max([np.searchsorted(ended, used) for ended, used in zip(surely_ended, done, strict=True)], axis=0)
    suspects = np.maximum(horizon - np.arange(count) - 1, 0)
    if suspects.sum() > FREE_PAIRS + PAIRS_PER_REQUEST * count:
        return None
    earlier = np.repeat(np.arange(count), suspects)
    later = earlier + 1 + np.arange(len(earlier)) - np.repeat(suspects.cumsum() - suspects, suspects)
    clash = np.zeros(len(earlier), bool)
    for used, ended in zip(done, born, strict=True):
        clash |= used[earlier] > ended[later]
    one, other = np.concatenate([earlier[clash], later[clash]]), np.concatenate([later[clash], earlier[clash]])
    return np.split(other[one.argsort(kind="stable")], np.bincount(one, minlength=count).cumsum()[:-1])
