"""Turns a schedule into each stream's list of tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from npulab.compiler.build.jobs.job import Job
from npulab.compiler.build.schedule.events import Schedule
from npulab.compiler.build.schedule.marks import BP_END, Entry
from npulab.simulator.program.tasks import Activate, CollectiveTask, Kernel, Record, Signal, Task, Wait

TO_DEVICE, TO_HOST = HOST_NOTIFIES = range(2)
"""The notifies by which host and device hand each other the inputs' and outputs' buffers."""


@dataclass(slots=True)
class Bundle:
    """An entry's tasks, with the waits before them and the records after them."""

    tasks: list[Task]
    waits: list[Task] = field(default_factory=list)
    records: list[Task] = field(default_factory=list)
    together: str | None = None
    """A name shared by bundles between which no split may come."""
    super_kernel: str | None = None

    def __iter__(self) -> Iterator[Task]:
        return iter((*self.waits, *self.tasks, *self.records))


class Ids:
    """Hands out the ids of events and of notifies, without gaps."""

    def __init__(self) -> None:
        self.used = {Signal.EVENT: 0, Signal.NOTIFY: len(HOST_NOTIFIES)}

    def take(self, signal: Signal) -> int:
        self.used[signal] += 1
        return self.used[signal] - 1

    def pair(self, signal: Signal, name: str, awaited: str = "") -> tuple[Record, Wait]:
        number = self.take(signal)
        return Record(signal, number, name), Wait(signal, number, name, awaited)


def lay_out(
    schedule: Schedule, tasks_of: Callable[[Entry], Sequence[Task]], signal: Signal, ids: Ids
) -> list[list[Bundle]]:
    """Each stream's bundles. Signals are numbered in the order of their waits, those of side streams last."""
    plan, requests = schedule.plan, schedule.plan.requests
    turns = count()
    bundles = {entry: Bundle([_in_turn(task, turns) for task in tasks_of(entry)]) for entry in plan.order}
    for job, name in requests.together.items():
        if job in bundles:
            bundles[job].together = name
    for job, scope in requests.scopes.items():
        if job in bundles:
            _join_super_kernel(bundles[job], scope)

    def side_signal(*ends: Entry) -> Signal | None:
        attachments = (requests.attached.get(end) for end in ends if isinstance(end, Job))
        return next((attachment.signal for attachment in attachments if attachment), None)

    pairs = [(need, entry, side_signal(entry, need)) for entry in plan.order for need in schedule.waits[entry]]
    for need, entry, own_signal in sorted(pairs, key=lambda pair: pair[2] is not None):
        record, wait = ids.pair(own_signal or signal, f"{need.name} -> {entry.name}", need.name)
        bundles[need].records.append(record)
        bundles[entry].waits.append(wait)

    streams: list[list[Bundle]] = [[] for _ in range(schedule.streams)]
    for entry, bundle in bundles.items():
        stream = streams[plan.stream[entry]]
        if entry is BP_END and not bundle.waits:  # ahead of the last gradient's records, so as not to count their cost
            stream[-1].tasks += bundle.tasks
            stream[-1].records += bundle.records
        else:
            stream.append(bundle)
    return streams


def _in_turn(task: Task, turns: Iterator[int]) -> Task:
    """`task`, with its turn if it is a collective or a call. Peers go by turns, as their streams may differ."""
    if isinstance(task, CollectiveTask) or (isinstance(task, Activate) and task.micro_batch is not None):
        return replace(task, turn=next(turns))
    return task


def _join_super_kernel(bundle: Bundle, scope: str) -> None:
    bundle.super_kernel = scope
    bundle.tasks = [replace(task, super_kernel=scope) if isinstance(task, Kernel) else task for task in bundle.tasks]
