"""The least time that any schedule of a graph's jobs can take."""

from collections import defaultdict
from collections.abc import Mapping

from npulab.compiler.build.jobs import Job, Jobs
from npulab.simulator.device import Device


def step_bound(jobs: Jobs, device: Device) -> int:
    """The longer of the critical path and the time for which the busiest resource is needed."""
    busy: defaultdict[str, float] = defaultdict(float)
    for job in jobs.order:
        demand = job.demand
        if demand.cores:
            busy[demand.engine] += demand.duration * demand.cores / device.cores.count(demand.engine)
        for channel, time in demand.loads:
            busy[channel] += time
    return int(max([0, *time_to_end(jobs).values(), *busy.values()]))


def time_to_end(jobs: Jobs) -> Mapping[Job, int]:
    """The length of the longest path that starts with each job."""
    remaining: dict[Job, int] = {}
    for job in reversed(jobs.order):
        remaining[job] = job.demand.duration + max((remaining[later] for later in jobs.needed_by[job]), default=0)
    return remaining
