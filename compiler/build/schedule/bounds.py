"""The least time that any schedule of a graph's jobs can take."""

from collections import defaultdict
from collections.abc import Mapping

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.schedule.directives import read_stream_requests
from npulab.compiler.options import BuildOptions
from npulab.simulator.engine.sites import without_launch
from npulab.simulator.hardware.device import Device


def step_bound(jobs: Jobs, device: Device, options: BuildOptions | None = None) -> int:
    """The longer of the critical path and the time for which the busiest resource is needed.

    Any member of a super kernel that `options` asks for may be spared its launch.
    """
    fused = read_stream_requests(jobs, options.directives.streams).scopes if options else {}
    durations: dict[Job, int] = {}
    busy: defaultdict[str, float] = defaultdict(float)
    for job in jobs.order:
        demand = without_launch(job.demand, device) if job in fused else job.demand
        durations[job] = demand.duration
        if demand.cores:
            busy[demand.engine] += demand.duration * demand.cores / device.cores.count(demand.engine)
        for channel, time in demand.loads:
            busy[channel] += time
    return int(max([0, *time_to_end(jobs, durations).values(), *busy.values()]))


def time_to_end(jobs: Jobs, durations: Mapping[Job, int] | None = None) -> Mapping[Job, int]:
    """The length of the longest path that starts with each job. By default a job takes as long as it does alone."""
    remaining: dict[Job, int] = {}
    for job in reversed(jobs.order):
        own = durations[job] if durations else job.demand.duration
        remaining[job] = own + max((remaining[later] for later in jobs.needed_by[job]), default=0)
    return remaining
