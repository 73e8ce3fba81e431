"""Fences keep streams from running far ahead of each other, so that the ids of events come free."""

from dataclasses import replace

from npulab.compiler.build.jobs.job import Job
from npulab.compiler.build.schedule.events import Schedule, insert_events
from npulab.compiler.build.schedule.marks import Entry, MarkedPlan
from npulab.simulator.program.work import Engine


def with_fences(schedule: Schedule, spacing: int) -> Schedule:
    """`schedule` with a fence after every `spacing` waits: a job that follows all before it, and precedes all after.

    That only adds order, so memory that was planned for `schedule` stays safe.
    """
    plan, order = schedule.plan, _by_start(schedule.plan)
    needs = dict(plan.needs)
    fence: list[Entry] = []
    since_fence: dict[int, Entry] = {}
    waits = 0
    for entry in order:
        waits += len(schedule.waits[entry])
        if waits > spacing and isinstance(entry, Job):
            needs[entry] = (*needs[entry], *since_fence.values())
            fence, since_fence, waits = [entry], {}, 0
        elif plan.stream[entry] not in since_fence:
            needs[entry] = (*needs[entry], *fence)
        since_fence[plan.stream[entry]] = entry
    return insert_events(replace(plan, order=order, needs=needs))


def _by_start(plan: MarkedPlan) -> tuple[Entry, ...]:
    """The entries in the order in which they would start on an idle chip. A fence in it holds up the least."""
    start: dict[Entry, int] = {}
    end: dict[Entry, int] = {}
    free, entered = [0] * plan.streams, 0
    for entry in plan.order:
        stream = plan.stream[entry]
        start[entry] = max([free[stream], *(end[need] for need in plan.needs[entry])])
        if isinstance(entry, Job) and entry.demand.engine is Engine.COLLECTIVE:  # they keep their order
            entered = start[entry] = max(entered, start[entry])
        end[entry] = free[stream] = start[entry] + (entry.demand.duration if isinstance(entry, Job) else 0)
    return tuple(sorted(plan.order, key=start.__getitem__))
