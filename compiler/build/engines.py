"""GraphEngine's stream assignment, which is the baseline: partitions take streams by their engines."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.build.partitions import Partition, find_partitions
from npulab.compiler.build.streams import StreamPlan, StreamSlot, grouped, labelled
from npulab.compiler.build.wishes import StreamRequests, engine_of
from npulab.compiler.directives.streams import StreamDirectives, StreamEngine, StreamsPerEngine
from npulab.compiler.ops.collectives import AllReduce

_PRIORITY = list(StreamEngine)
_ATTACHING = (StreamEngine.CPU, StreamEngine.COPY)


def engine_streams(jobs: Jobs, wishes: StreamRequests, directives: StreamDirectives) -> StreamPlan:
    seats = _by_partition(find_partitions(jobs, wishes.labels), wishes.forced, directives.per_engine)
    for job, group in wishes.groups.items():
        seats[job] = grouped(group, seats[job].lane)
    for job in _after_buckets(jobs, wishes.labels) if directives.overlap_all_reduce else ():
        seats[job] = StreamSlot(
            ("after bucket", seats[job].lane), "it follows an all-reduce, and would block other work"
        )
    return StreamPlan.of(jobs.order, _without_idle_detours(seats, jobs, wishes), wishes)


def _by_partition(
    partitions: Sequence[Partition], forced: Collection[Job], limits: StreamsPerEngine
) -> dict[Job, StreamSlot]:
    seats: dict[Partition, StreamSlot] = {}
    owner: dict[Partition, StreamEngine] = {}
    """The engine that the stream of each partition was opened for."""
    opened: Counter[StreamEngine] = Counter()
    heirs = {each: sum(later.engine is each.engine for later in each.successors) for each in partitions}

    def may_follow(partition: Partition, earlier: Partition, is_forced: bool) -> bool:
        if earlier.label or earlier.engine is StreamEngine.COLLECTIVE:
            return False
        suits = partition.engine in (earlier.engine, owner[earlier], *_ATTACHING)
        has_rival = heirs[earlier] > (partition.engine is earlier.engine)
        return is_forced or (suits and not has_rival)

    for partition in partitions:
        engine = owner[partition] = partition.engine
        is_forced = any(job in forced for job in partition.jobs)
        if partition.label:
            seats[partition] = labelled(partition.label)
        elif engine is StreamEngine.COLLECTIVE:
            seats[partition] = StreamSlot(engine, "collectives have a stream of their own")
        elif hosts := [earlier for earlier in partition.predecessors if may_follow(partition, earlier, is_forced)]:
            host = min(hosts, key=lambda earlier: _PRIORITY.index(earlier.engine))
            owner[partition] = owner[host]
            seats[partition] = StreamSlot(seats[host].lane, f"its partition follows that of {host.jobs[-1].name!r}")
        else:
            turn = opened[engine] % getattr(limits, engine)
            opened[engine] += 1
            seats[partition] = StreamSlot((engine, turn), f"its partition took the next stream of the engine {engine}")
    return {job: seats[partition] for partition in partitions for job in partition.jobs}


def _after_buckets(jobs: Jobs, labels: Mapping[Job, str]) -> list[Job]:
    """The jobs that depend on reduced gradients. On the main stream they would block the backward pass."""
    reached: dict[Job, None] = {}
    for job in jobs.order:
        is_bucket = isinstance(job.node.op, AllReduce) and job.node.op.bucket
        producers = (producer for value in job.node.inputs if (producer := jobs.producer(value)))
        if is_bucket or any(each in reached and labels.get(each) == labels.get(job) for each in producers):
            reached[job] = None
    return [job for job in reached if not isinstance(job.node.op, AllReduce) and job not in labels]


def _without_idle_detours(seats: Mapping[Job, StreamSlot], jobs: Jobs, wishes: StreamRequests) -> dict[Job, StreamSlot]:
    """A lone job between two neighbours on another stream overlaps nothing, so it joins them."""
    seats = dict(seats)
    stream = StreamPlan.of(jobs.order, seats, wishes).stream
    reserved = {*wishes.labels, *wishes.attached}
    by_stream = sorted((job for job in jobs.order if job not in reserved), key=stream.__getitem__)
    follower = {job: after for job, after in pairwise(by_stream) if stream[job] == stream[after]}
    for job in jobs.order:
        if job in wishes.labels or job in wishes.groups or engine_of(job) is StreamEngine.COLLECTIVE:
            continue
        earlier, later = jobs.needs[job], set(jobs.needed_by[job])
        is_alone = all(seats[other].lane != seats[job].lane for other in (*earlier, *later))
        if is_alone and (host := next((need for need in earlier if follower.get(need) in later), None)):
            seats[job] = StreamSlot(
                seats[host].lane, f"it would overlap nothing, so it joins its producer {host.name!r}"
            )
    return seats
