"""Turns a schedule into each stream's list of tasks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from npulab.compiler.build.events import Schedule
from npulab.compiler.build.marks import BP_END, Entry
from npulab.simulator.tasks import Record, Signal, Task, Wait

Bundle: TypeAlias = list[Task]
"""An entry's waits, tasks and records, which stay together on one stream."""


def lay_out(schedule: Schedule, tasks_of: Callable[[Entry], Sequence[Task]]) -> list[list[Bundle]]:
    """Each stream's bundles, with the events numbered from 0 in the order of their waits."""
    waits: defaultdict[Entry, list[Task]] = defaultdict(list)
    records: defaultdict[Entry, list[Task]] = defaultdict(list)
    pairs = ((need, entry) for entry in schedule.plan.order for need in schedule.waits[entry])
    for event, (need, entry) in enumerate(pairs):
        name = f"{need.name} -> {entry.name}"
        records[need].append(Record(Signal.EVENT, event, name))
        waits[entry].append(Wait(Signal.EVENT, event, name))
    streams: list[list[Bundle]] = [[] for _ in range(schedule.streams)]
    previous = schedule.plan.order[0]
    for entry in schedule.plan.order:
        stream = streams[schedule.plan.stream[entry]]
        if entry == BP_END and not waits[entry]:  # ahead of the last gradient's records, so as not to count their cost
            ahead = len(stream[-1]) - len(records[previous])
            stream[-1][ahead:ahead] = tasks_of(entry)
            stream[-1] += records[entry]
        else:
            stream.append([*waits[entry], *tasks_of(entry), *records[entry]])
        previous = entry
    return streams
