"""GraphEngine's stream assignment, which is the baseline: partitions take streams by their engines."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.schedule.directives import StreamRequests, engine_of
from npulab.compiler.build.schedule.partitions import Partition, find_partitions
from npulab.compiler.build.schedule.streams import StreamPlan, StreamSlot, communicator_slots, grouped, labelled
from npulab.compiler.directives.streams import StreamDirectives, StreamEngine, StreamsPerEngine
from npulab.compiler.ops.collectives import Collective, is_bucket
from npulab.simulator.hardware.device import Device

_PRIORITY = list(StreamEngine)
_ATTACHING = (StreamEngine.CPU, StreamEngine.COPY)


def engine_streams(jobs: Jobs, requests: StreamRequests, directives: StreamDirectives, device: Device) -> StreamPlan:
    slots = _by_partition(find_partitions(jobs, requests.labels), requests.forced, directives.per_engine)
    slots |= communicator_slots(jobs, requests, device)
    for job, group in requests.groups.items():
        slots[job] = grouped(group, slots[job].lane)
    for job in _after_buckets(jobs, requests.labels) if directives.overlap_all_reduce else ():
        slots[job] = StreamSlot(
            ("after bucket", slots[job].lane), "it follows an all-reduce, and would block other work"
        )
    return StreamPlan.of(jobs.order, _without_idle_detours(slots, jobs, requests), requests)


def _by_partition(
    partitions: Sequence[Partition], forced: Collection[Job], limits: StreamsPerEngine
) -> dict[Job, StreamSlot]:
    slots: dict[Partition, StreamSlot] = {}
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
            slots[partition] = labelled(partition.label)
        elif engine is StreamEngine.COLLECTIVE:
            slots[partition] = StreamSlot(engine, "collectives have a stream of their own")
        elif hosts := [earlier for earlier in partition.predecessors if may_follow(partition, earlier, is_forced)]:
            host = min(hosts, key=lambda earlier: _PRIORITY.index(earlier.engine))
            owner[partition] = owner[host]
            slots[partition] = StreamSlot(slots[host].lane, f"its partition follows that of {host.jobs[-1].name!r}")
        else:
            turn = opened[engine] % getattr(limits, engine)
            opened[engine] += 1
            slots[partition] = StreamSlot((engine, turn), f"its partition took the next stream of the engine {engine}")
    return {job: slots[partition] for partition in partitions for job in partition.jobs}


def _after_buckets(jobs: Jobs, labels: Mapping[Job, str]) -> list[Job]:
    """The jobs that depend on reduced gradients. On the main stream they would block the backward pass."""
    reached: dict[Job, None] = {}
    for job in jobs.order:
        producers = (producer for value in job.node.inputs if (producer := jobs.producer(value)))
        if is_bucket(job.node.op) or any(each in reached and labels.get(each) == labels.get(job) for each in producers):
            reached[job] = None
    return [job for job in reached if not isinstance(job.node.op, Collective) and job not in labels]


def _without_idle_detours(
    slots: Mapping[Job, StreamSlot], jobs: Jobs, requests: StreamRequests
) -> dict[Job, StreamSlot]:
    """A lone job between two neighbours on another stream overlaps nothing, so it joins them."""
    slots = dict(slots)
    stream = StreamPlan.of(jobs.order, slots, requests).stream
    reserved = {*requests.labels, *requests.attached}
    by_stream = sorted((job for job in jobs.order if job not in reserved), key=stream.__getitem__)
    follower = {job: after for job, after in pairwise(by_stream) if stream[job] == stream[after]}
    for job in jobs.order:
        if job in requests.labels or job in requests.groups or engine_of(job) is StreamEngine.COLLECTIVE:
            continue
        earlier, later = jobs.needs[job], set(jobs.needed_by[job])
        is_alone = all(slots[other].lane != slots[job].lane for other in (*earlier, *later))
        if is_alone and (host := next((need for need in earlier if follower.get(need) in later), None)):
            slots[job] = StreamSlot(
                slots[host].lane, f"it would overlap nothing, so it joins its producer {host.name!r}"
            )
    return slots
