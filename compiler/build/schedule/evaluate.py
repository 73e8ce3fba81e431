"""Times schedules on the simulator, before any memory is planned."""

import math
from collections.abc import Hashable

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.reuse import reused
from npulab.compiler.build.schedule.directives import StreamRequests
from npulab.compiler.build.schedule.events import Schedule
from npulab.compiler.build.schedule.marks import Entry
from npulab.compiler.build.schedule.physical import streams_within_limits
from npulab.compiler.ops.storage import GetNext
from npulab.compiler.options import BuildOptions
from npulab.simulator.engine.replay import time_streams
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Kernel, Memset, Routine, Task
from npulab.simulator.program.work import Demand, Engine

STREAM_PRICE = 0.002
"""The share of the time that twice as many streams must save, since streams cost memory."""
FEW_STREAMS, CROWD_PRICE = 4, 0.004
"""Each stream beyond the first few must save this share too, or a trifle would be spread over dozens."""

_NOTIFYING = Memset(name="", op="")
"""Stands for the notify that a collective sends its peers, and that GetNext sends the host."""


def priced(duration: float, streams: int) -> float:
    return duration * (1 + STREAM_PRICE * math.log2(max(streams, 1)) + CROWD_PRICE * max(streams - FEW_STREAMS, 0))


class Evaluator:
    """Each runs on one rank whose peers keep pace. Tasks are stand-ins, which ask the chip for what their jobs do."""

    def __init__(self, jobs: Jobs, device: Device, options: BuildOptions) -> None:
        self._device, self._options = device, options
        self._tasks: dict[Entry, list[Task]] = {job: _stand_ins(job) for job in jobs.order}
        self._demands = {job.name: job.demand for job in jobs.order}
        self._demands[_NOTIFYING.name] = Demand(device.costs.notify_record_ns, Engine.COPY)

    def duration(self, schedule: Schedule) -> float:
        """The simulated time of `schedule`, or infinity if the device has too few streams or signals for it."""
        plan = schedule.plan
        jobs = [entry for entry in plan.order if isinstance(entry, Job)]
        if schedule.streams == 1 and not plan.requests.scopes and all(len(self._tasks[job]) == 1 for job in jobs):
            return sum(job.demand.duration for job in jobs)  # nothing contends, and nothing waits
        if plan.requests != StreamRequests():
            return self._simulated(schedule)
        return reused(lambda: self._problem(schedule), lambda: self._simulated(schedule))

    def _problem(self, schedule: Schedule) -> Hashable:
        plan = schedule.plan
        return self._options.directives.streams.signal, *(
            (
                (entry.demand, len(self._tasks[entry])) if isinstance(entry, Job) else entry,
                plan.stream[entry],
                len(plan.before.get(entry, ())) + len(plan.after.get(entry, ())),
                *map(schedule.position.__getitem__, schedule.waits[entry]),
            )
            for entry in plan.order
        )

    def _simulated(self, schedule: Schedule) -> float:
        plan = schedule.plan

        def tasks_of(entry: Entry) -> list[Task]:
            tasks = self._tasks[entry] if isinstance(entry, Job) else [entry]
            return [*plan.before.get(entry, ()), *tasks, *plan.after.get(entry, ())]

        streams, fits = streams_within_limits(schedule, tasks_of, self._device, self._options, loops=False)
        return time_streams(streams.tasks, self._demands, self._device) if fits else math.inf


def _stand_ins(job: Job) -> list[Task]:
    if job.work:
        return [Kernel(name=job.name, op="", work=job.work, routine=Routine("", 0, ""))]
    transfer = Memset(name=job.name, op="")
    if job.demand.engine is Engine.COLLECTIVE:
        return [_NOTIFYING, transfer]
    return [transfer, _NOTIFYING] if isinstance(job.node.op, GetNext) else [transfer]
