"""List scheduling: each job in turn goes to the stream on which it can start first."""

from bisect import bisect_right
from collections.abc import Sequence

from npulab.compiler.build.bounds import time_to_end
from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.build.streams import StreamPlan
from npulab.compiler.graph.order import topological_order
from npulab.simulator.device import Device
from npulab.simulator.work import CORE_ENGINES, Engine


def critical_path_first(jobs: Jobs) -> list[Job]:
    index = {job: position for position, job in enumerate(jobs.order)}
    urgency = time_to_end(jobs)
    needs = [[index[need] for need in jobs.needs[job]] for job in jobs.order]
    return [jobs.order[position] for position in topological_order(needs, [urgency[job] for job in jobs.order])]


def list_schedule(jobs: Jobs, order: Sequence[Job], device: Device, width: int) -> StreamPlan:
    """Spread `order` over at most `width` streams, and one more for collectives. Bandwidth is not modelled here."""
    event = device.costs.event_record_ns
    cores = {engine: [0] * device.cores.count(engine) for engine in CORE_ENGINES}
    stream_free = [0] * (width + 1)
    stream: dict[Job, int] = {}
    end: dict[Job, int] = {}

    def start_on(candidate: int, job: Job) -> tuple[int, int]:
        """What starting there costs, counting the events against it, and when that would be."""
        demand, needs = job.demand, jobs.needs[job]
        inputs = max((end[need] + event * (stream[need] != candidate) for need in needs), default=0)
        start = max(inputs, stream_free[candidate], cores[demand.engine][demand.cores - 1] if demand.cores else 0)
        crossings = len({stream[need] for need in needs} - {candidate}) if needs else candidate > 0
        return start + event * crossings, start

    for job in order:
        demand = job.demand
        candidates = [width] if demand.engine is Engine.COLLECTIVE else range(width)
        (_, start), chosen = min((start_on(candidate, job), candidate) for candidate in candidates)
        stream[job] = chosen
        end[job] = stream_free[chosen] = start + demand.duration
        if demand.cores:
            # Take the cores that came free last, and leave the earlier ones to a later, smaller kernel.
            free = cores[demand.engine]
            idle = bisect_right(free, start)
            free[idle - demand.cores : idle] = [end[job]] * demand.cores
            free.sort()
    return StreamPlan.of(order, stream)
