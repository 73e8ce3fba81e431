"""Where ranks meet, and the bytes that they exchange there."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import assert_never

import numpy as np
import simpy

from npulab.simulator.errors import ScheduleError
from npulab.simulator.program.tasks import CollectiveTask, Exchange, Group
from npulab.simulator.program.tensors import Array, is_float


@dataclass(eq=False)
class Meeting:
    """One execution of one collective. It starts when the last rank arrives, and ends when the last is done."""

    group: Group
    expected: Collection[int]
    """The members that are simulated."""
    gathered: simpy.Event
    done: simpy.Event
    arrived: dict[int, tuple[CollectiveTask, tuple[Array, ...]]] = field(default_factory=dict)
    finished: int = 0

    def arrive(self, rank: int, task: CollectiveTask, operands: tuple[Array, ...]) -> None:
        other_rank, (other, _) = next(iter(self.arrived.items()), (rank, (task, ())))
        if other is not task and other.signature != task.signature:
            raise ScheduleError(
                f"mismatched collective: rank {other_rank} enters {other.name!r} as {other.signature}, "
                f"but rank {rank} enters {task.name!r} as {task.signature}"
            )
        self.arrived[rank] = task, operands
        if len(self.arrived) == len(self.expected):
            self.gathered.succeed()

    def finish(self) -> simpy.Event:
        self.finished += 1
        return self.done.succeed() if self.finished == len(self.expected) else self.done

    def received(self, rank: int) -> list[Array]:
        """What `rank` gets, cut into the tensors that it writes."""
        types = [operand.type for operand in self.arrived[rank][0].writes]
        parts = np.split(self._delivered[rank], np.cumsum([type.size for type in types], dtype=int))
        return [part.reshape(type.shape) for part, type in zip(parts[:-1], types, strict=True)]

    @cached_property
    def _delivered(self) -> dict[int, Array]:
        task, _ = self.arrived[self.group[0]]
        if task.uneven:
            operands = [self.arrived[rank][1] for rank in self.group]
            return dict(zip(self.group, _deliver_rows(operands, task.writes[0].type.size), strict=True))
        empty = np.empty(0, task.payload.dtype)
        sent = [np.concatenate([empty, *(part.ravel() for part in self.arrived[rank][1])]) for rank in self.group]
        return dict(zip(self.group, _deliver(task, sent), strict=True))


def rows_by_member(counts: Array, members: int) -> list[int]:
    return [int(own.sum()) for own in np.split(counts, members)]


def _deliver_rows(operands: Sequence[tuple[Array, ...]], room: int) -> list[Array]:
    """What each member of an uneven all-to-all gets, with zeros in the rest of its `room`."""
    runs = (np.split(rows, np.cumsum(rows_by_member(sent, len(operands))))[:-1] for rows, sent, _ in operands)
    arrived = (np.concatenate(own).ravel() for own in zip(*runs, strict=True))
    return [np.pad(own, (0, room - own.size)) for own in arrived]


def _deliver(task: CollectiveTask, sent: list[Array]) -> list[Array]:
    ranks, (cut_blocks, joined_blocks) = len(sent), task.blocks

    def cut(whole: Array) -> list[Array]:
        return [part.ravel() for part in np.split(whole.reshape(cut_blocks, -1), ranks, 1)]

    def joined(parts: Iterable[Array]) -> Array:
        return np.concatenate([part.reshape(joined_blocks, -1) for part in parts], 1).ravel()

    match task.exchange:
        case Exchange.ALL_REDUCE:
            return [_sum_in_rank_order(sent)] * ranks
        case Exchange.REDUCE:
            total = _sum_in_rank_order(sent)
            return [total if member == task.root else np.zeros_like(total) for member in range(ranks)]
        case Exchange.REDUCE_SCATTER:
            return cut(_sum_in_rank_order(sent))
        case Exchange.ALL_GATHER:
            return [joined(sent)] * ranks
        case Exchange.ALL_TO_ALL:
            return list(map(joined, zip(*map(cut, sent), strict=True)))
        case Exchange.BROADCAST | Exchange.SEND:
            return [sent[task.root]] * ranks
        case Exchange.SHIFT:
            return [sent[-1], *sent[:-1]]
        case _:
            assert_never(task.exchange)


def _sum_in_rank_order(sent: list[Array]) -> Array:
    dtype = sent[0].dtype
    total = sent[0].astype(np.float32 if is_float(dtype) and dtype.itemsize < 4 else dtype)
    for buffer in sent[1:]:
        total += buffer
    with np.errstate(over="ignore"):  # an infinite sum is the model's own affair
        return total.astype(dtype, copy=False)
