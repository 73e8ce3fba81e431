"""A run's tasks, each linked to the one that let it go on."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum

import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.program.tasks import HOST_STREAM

WORK = ("kernel", "copy", "memset", "collective")


class Cause(StrEnum):
    """Why a stream was not working."""

    EVENT = "event"
    CORES = "busy cores"
    HOST = "host"
    INPUT = "input"
    PEER = "peer"
    FINISHED = "finished"
    JUMP = "jumps"
    DORMANT = "dormant"


@dataclass(eq=False, slots=True)
class TimedTask:
    """A row of the task table."""

    task: int
    rank: int
    step: int
    stream: int
    kind: str
    name: str
    op: str | None
    engine: str | None
    sync_id: int | None
    log_id: int | None
    start_ns: int
    end_ns: int
    op_class: str | None
    cores: int | None
    nodes: Sequence[str] | None
    group: int | None
    sequence: int | None
    input_types: Sequence[str] | None
    output_types: Sequence[str] | None
    solo_ns: int | None
    memory_ns: int | None
    link_ns: int | None

    @property
    def duration(self) -> int:
        return self.end_ns - self.start_ns

    @property
    def is_work(self) -> bool:
        """Whether the device computes or moves data in it."""
        return self.kind in WORK and self.stream != HOST_STREAM

    @property
    def is_wait(self) -> bool:
        return self.kind.endswith("_wait")

    @property
    def is_waking(self) -> bool:
        """Whether a dormant stream starts with it. It takes no time, since that stream was not waiting."""
        return self.is_wait and self.name == f"activate stream {self.stream}"

    @property
    def overhead(self) -> Cause:
        """What the time of a task that is not work is spent on."""
        if self.kind == "produce":
            return Cause.INPUT
        if self.kind == "jump":
            return Cause.JUMP
        if self.kind.startswith("event"):
            return Cause.EVENT
        return Cause.HOST if self.group is None else Cause.PEER


class History:
    def __init__(self, table: pa.Table, steps: Collection[int]) -> None:
        table = table.filter(pc.field("step").isin(steps)).sort_by("task")
        self.tasks: list[TimedTask] = list(
            map(TimedTask, *(table[field.name].to_pylist() for field in fields(TimedTask)))
        )
        self.streams: defaultdict[tuple[int, int], list[TimedTask]] = defaultdict(list)
        """By rank and number."""
        self.previous: dict[TimedTask, TimedTask] = {}
        self.last_work: dict[TimedTask, TimedTask] = {}
        """For a task that is not work, the latest work before it in its stream and step."""
        self._ended: dict[tuple[int, int, str | None], TimedTask] = {}
        for task in self.tasks:
            self._add(task)
        self.record_of: dict[TimedTask, TimedTask] = dict(_pair_signals(self.tasks))
        """The record that released each wait. At a collective, that of the last rank to come."""

    def _add(self, task: TimedTask) -> None:
        stream = self.streams[task.rank, task.stream]
        if stream:
            self.previous[task] = before = stream[-1]
            work = before if before.is_work else self.last_work.get(before)
            if work and work.step == task.step and not task.is_work:
                self.last_work[task] = work
        stream.append(task)
        if task.duration and not task.is_wait:
            self._ended[task.rank, task.end_ns, task.engine] = self._ended[task.rank, task.end_ns, None] = task

    def held_up_by(self, task: TimedTask) -> TimedTask | None:
        """The task whose end let this one start, or for a wait, end."""
        if task.is_wait and (task.duration or task.is_waking) and task in self.record_of:
            return self.record_of[task]
        before = self.previous.get(task)
        if before and before.end_ns == task.start_ns:
            return before
        # A kernel that starts late got its cores from another. Anything else waited for the step before to end.
        return self._ended.get((task.rank, task.start_ns, task.engine), before)


def _pair_signals(tasks: Sequence[TimedTask]) -> Iterator[tuple[TimedTask, TimedTask]]:
    records: defaultdict[Hashable, list[TimedTask]] = defaultdict(list)
    waits: defaultdict[Hashable, list[TimedTask]] = defaultdict(list)
    for task in sorted((task for task in tasks if task.sync_id is not None), key=lambda task: task.end_ns):
        signal = task.sync_id if task.group is None else (task.group, task.step, task.sequence)
        (waits if task.is_wait else records)[signal].append(task)
    for key, waiting in waits.items():
        at_a_collective = waiting[0].group is not None
        yield from zip(waiting, records[key][-1:] * len(waiting) if at_a_collective else records[key], strict=False)
