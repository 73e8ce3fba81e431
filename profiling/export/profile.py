"""One rank's part of a run, as a profiler on that device would have seen it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from npulab.profiling.export.chrome import each_rank
from npulab.profiling.run.operands import OperandType, read_operand
from npulab.profiling.run.selection import RunSelection
from npulab.profiling.run.steps import TimeSpan
from npulab.simulator.program.tasks import HOST_STREAM, Exchange, Pool
from npulab.simulator.trace import Trace

_WORK = ("kernel", "copy", "memset", "collective")


@dataclass(slots=True)
class ProfiledTask:
    """A row of the task table, with the columns that exports use."""

    task: int
    step: int
    stream: int
    kind: str
    name: str
    op: str
    engine: str
    start_ns: int
    end_ns: int
    cores: int
    group: int
    sequence: int
    signature: str
    input_types: Sequence[str] | None
    output_types: Sequence[str] | None

    @property
    def inputs(self) -> list[OperandType]:
        return [read_operand(text) for text in self.input_types or ()]

    @property
    def outputs(self) -> list[OperandType]:
        return [read_operand(text) for text in self.output_types or ()]

    @property
    def span(self) -> TimeSpan:
        return TimeSpan(self.start_ns, self.end_ns)

    @property
    def duration_ns(self) -> int:
        return self.end_ns - self.start_ns


@dataclass(frozen=True)
class ProfiledCollective:
    """Its three rows as one: the rank tells its peers that it has come, waits for theirs, and exchanges the bytes."""

    task: ProfiledTask
    notify: TimeSpan
    wait: TimeSpan

    @property
    def span(self) -> TimeSpan:
        """Profilers count the wait as communication, and so do our reduce marks."""
        return TimeSpan(self.notify.start, self.task.end_ns)

    @property
    def exchange(self) -> Exchange:
        return Exchange(self.task.signature.split()[0])

    @property
    def receives(self) -> bool:
        return self.exchange is Exchange.SEND and not self.task.inputs

    @property
    def nbytes(self) -> int:
        """The whole buffer on one rank."""
        return max(sum(operand.nbytes for operand in side) for side in (self.task.inputs, self.task.outputs))


@dataclass(frozen=True)
class ProfiledStep:
    number: int
    span: TimeSpan
    metrics: Mapping[str, Any]
    """Its row of the step trace."""
    kernels: Sequence[ProfiledTask]
    collectives: Sequence[ProfiledCollective]


@dataclass(frozen=True)
class Profile:
    selection: RunSelection
    """Of a run whose tasks and accesses are this rank's alone."""
    rank: int

    @property
    def trace(self) -> Trace:
        return self.selection.run.trace

    @property
    def stand_in(self) -> int:
        return self.selection.stand_in(self.rank)

    @cached_property
    def table(self) -> pa.Table:
        return self.selection.tasks(self.rank)

    @cached_property
    def tasks(self) -> list[ProfiledTask]:
        """Those that take time, in the order of their starts."""
        timed = self.table.filter(pc.field("end_ns") > pc.field("start_ns"))
        timed = timed.sort_by([("start_ns", "ascending"), ("task", "ascending")])
        return list(map(ProfiledTask, *(timed[field.name].to_pylist() for field in fields(ProfiledTask))))

    @cached_property
    def work(self) -> list[ProfiledTask]:
        """Kernels, copies and collectives. Every other kind of task is bookkeeping."""
        return [task for task in self.tasks if task.kind in _WORK]

    @cached_property
    def device_work(self) -> list[ProfiledTask]:
        return [task for task in self.work if task.stream != HOST_STREAM]

    @cached_property
    def collectives(self) -> dict[int, ProfiledCollective]:
        """By task."""
        return {collective.task.task: collective for collective in self._collectives()}

    def _collectives(self) -> Iterator[ProfiledCollective]:
        spans = {(row.step, row.group, row.sequence, row.kind): row.span for row in self.tasks if row.group is not None}
        for task in (task for task in self.work if task.kind == "collective"):
            meeting = task.step, task.group, task.sequence
            wait = spans.get((*meeting, "notify_wait"), TimeSpan(task.start_ns, task.start_ns))
            yield ProfiledCollective(
                task, spans.get((*meeting, "notify_record"), TimeSpan(wait.start, wait.start)), wait
            )

    def span(self, task: ProfiledTask) -> TimeSpan:
        """For how long `task` holds its stream."""
        return self.collectives[task.task].span if task.kind == "collective" else task.span

    @cached_property
    def steps(self) -> list[ProfiledStep]:
        kernels: defaultdict[int, list[ProfiledTask]] = defaultdict(list)
        collectives: defaultdict[int, list[ProfiledCollective]] = defaultdict(list)
        for task in self.work:
            if task.kind == "kernel":
                kernels[task.step].append(task)
            elif task.kind == "collective":
                collectives[task.step].append(self.collectives[task.task])
        return [
            ProfiledStep(
                row["step"],
                TimeSpan(row["start_ns"], row["end_ns"]),
                row,
                kernels[row["step"]],
                collectives[row["step"]],
            )
            for row in self.selection.step_trace(self.rank).to_pylist()
        ]

    def copy_direction(self, task: ProfiledTask) -> str:
        return self._host_copies.get(task.task, "DtoD")

    @cached_property
    def _host_copies(self) -> dict[int, str]:
        accesses = self.trace.accesses.filter(pc.field("pool") == Pool.HOST.value)
        return {row["task"]: "DtoH" if row["write"] else "HtoD" for row in accesses.to_pylist()}


def profiles(selection: RunSelection) -> Iterator[Profile]:
    return (Profile(own, rank) for rank, own in each_rank(selection))
