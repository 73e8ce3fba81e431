"""Stream assignment by GraphEngine's policies: everything on one stream, or a stream for each engine."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.ops.collectives import AllReduce
from npulab.simulator.work import Engine

AI_CORE = "ai core"


@dataclass(frozen=True)
class StreamPlan:
    order: tuple[Job, ...]
    """A topological order, which each stream follows."""
    stream: Mapping[Job, int]

    @classmethod
    def of(cls, order: Sequence[Job], lanes: Mapping[Job, Hashable]) -> "StreamPlan":
        """Number the lanes without gaps. The first that runs a kernel is stream 0, which starts and ends the step."""
        numbers: dict[Hashable, int] = {}
        for job in sorted(order, key=lambda job: job.demand.engine not in (Engine.CUBE, Engine.VECTOR)):
            numbers.setdefault(lanes[job], len(numbers))
        return cls(tuple(order), {job: numbers[lanes[job]] for job in order})


def single_stream(jobs: Jobs) -> StreamPlan:
    return StreamPlan(jobs.order, dict.fromkeys(jobs.order, 0))


def engine_streams(jobs: Jobs) -> StreamPlan:
    """Cube and vector kernels share a stream, and collectives have their own. What follows a bucket moves aside."""
    lanes: dict[Job, str] = {}
    for job in jobs.order:
        lanes[job] = _engine(job) if _engine(job) in (AI_CORE, Engine.COLLECTIVE) else _attached(job, jobs, lanes)
    reduced = _after_buckets(jobs)
    plan = StreamPlan.of(jobs.order, {job: (lane, job in reduced) for job, lane in lanes.items()})
    return StreamPlan.of(jobs.order, _without_idle_detours(plan, jobs))


def _engine(job: Job) -> str:
    return AI_CORE if job.demand.engine in (Engine.CUBE, Engine.VECTOR) else job.demand.engine


def _attached(job: Job, jobs: Jobs, lanes: Mapping[Job, str]) -> str:
    """A CPU kernel or a copy follows a predecessor, unless that would hold up more work of that one's own engine."""
    hosts = [
        need
        for need in jobs.needs[job]
        if _engine(need) != Engine.COLLECTIVE
        and not any(other is not job and _engine(other) == _engine(need) for other in jobs.needed_by[need])
    ]
    return lanes[min(hosts, key=lambda host: _engine(host) != AI_CORE)] if hosts else _engine(job)


def _after_buckets(jobs: Jobs) -> set[Job]:
    """The jobs that depend on reduced gradients. On the main stream they would block the backward pass."""
    tainted: set[Job] = set()
    for job in jobs.order:
        is_bucket = isinstance(job.node.op, AllReduce) and job.node.op.bucket
        if is_bucket or any(jobs.producer(value) in tainted for value in job.node.inputs):
            tainted.add(job)
    return {job for job in tainted if job.demand.engine is not Engine.COLLECTIVE}


def _without_idle_detours(plan: StreamPlan, jobs: Jobs) -> dict[Job, int]:
    """A lone job between two neighbours on another stream overlaps nothing, so it joins them."""
    stream = dict(plan.stream)
    by_stream = sorted(plan.order, key=stream.__getitem__)
    follower = {job: after for job, after in pairwise(by_stream) if stream[job] == stream[after]}
    for job in plan.order:
        earlier, later = jobs.needs[job], jobs.needed_by[job]
        alone = all(stream[other] != stream[job] for other in (*earlier, *later))
        if alone and job.demand.engine is not Engine.COLLECTIVE:
            stream[job] = next((stream[need] for need in earlier if follower.get(need) in later), stream[job])
    return stream
