"""Where the marks go whose log ids cut a step into its phases."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.schedule.directives import StreamRequests
from npulab.compiler.build.schedule.streams import StreamPlan
from npulab.compiler.graph import Op, Value
from npulab.compiler.ops.collectives import AllReduce, Recv, ReduceScatter, is_bucket
from npulab.compiler.ops.storage import GetNext
from npulab.compiler.ops.training import Accumulate, Update
from npulab.compiler.ops.turns import Turns
from npulab.compiler.options import BuildOptions
from npulab.simulator.errors import InputError
from npulab.simulator.program.tasks import LogId, Mark

Entry: TypeAlias = Job | Mark
"""A mark is an entry of its own if it may have to wait for other streams."""

START = Mark(LogId.MODEL_START, "model start")
FP_START = Mark(LogId.FP_START, "fp start")
BP_END = Mark(LogId.BP_END, "bp end")
END = Mark(LogId.ITERATION_END, "iteration end")
MODEL_END = Mark(LogId.MODEL_END, "model end")


@dataclass(frozen=True)
class MarkedPlan:
    """A stream plan in which everything follows `START` and precedes `END`, both on stream 0."""

    order: tuple[Entry, ...]
    stream: Mapping[Entry, int]
    needs: Mapping[Entry, Sequence[Entry]]
    before: Mapping[Entry, Sequence[Mark]]
    after: Mapping[Entry, Sequence[Mark]]
    reason: Mapping[Job, str] = field(default_factory=dict)
    requests: StreamRequests = field(default_factory=StreamRequests)

    @cached_property
    def streams(self) -> int:
        return 1 + max(self.stream.values())

    def why(self, job: Job) -> str:
        """The reason why `job` is on its stream, in a few plain words."""
        return self.reason[job]


def place_marks(jobs: Jobs, plan: StreamPlan, options: BuildOptions) -> MarkedPlan:
    before: defaultdict[Entry, list[Mark]] = defaultdict(list)
    after: defaultdict[Entry, list[Mark]] = defaultdict(list, {END: [MODEL_END]})
    forward, backward = _points(jobs, plan, options)
    if forward:
        before[forward].append(FP_START)
    for job, begin, end in _numbered(plan):
        before[job].append(begin)
        after[job].append(end)
    return replace(enclose(jobs, plan, backward), before=dict(before), after=dict(after))


def enclose(jobs: Jobs, plan: StreamPlan, backward: Sequence[Job] = ()) -> MarkedPlan:
    """Add the marks that are entries: `START`, `END`, and `BP_END` once the jobs in `backward` have ended."""
    order: list[Entry] = [START, *plan.order, END]
    stream: dict[Entry, int] = dict.fromkeys((START, END), 0)
    stream.update(plan.stream.items())
    needs: dict[Entry, Sequence[Entry]] = {START: ()} | {job: jobs.needs[job] or (START,) for job in plan.order}
    if backward:
        order.insert(order.index(backward[-1]) + 1, BP_END)
        # With nothing left to run, stream 0 has to wait for the others in any case.
        stream[BP_END], needs[BP_END] = 0 if order[-2] is BP_END else stream[backward[-1]], backward
    followed = {need for earlier in needs.values() for need in earlier}
    last = {stream[entry]: entry for entry in order[:-1]}
    needs[END] = [entry for entry in last.values() if entry not in followed]
    return MarkedPlan(tuple(order), stream, needs, {}, {}, plan.reason, plan.requests)


def _points(jobs: Jobs, plan: StreamPlan, options: BuildOptions) -> tuple[Job | None, list[Job]]:
    """The job that starts the forward pass, and those that the end of the backward pass waits for, in order."""
    forward = _named(jobs, options.fp_point, "fp")[0] if options.fp_point else _first_reader_of_input(jobs, plan)
    if options.bp_point:
        last = _named(jobs, options.bp_point, "bp")[-1]
        if forward and _leads_to(last, forward, jobs):
            raise InputError(f"the bp point {options.bp_point!r} runs before the fp point {forward.name!r}")
        awaited = {forward, last}
    else:
        awaited = {forward, *_last_producers(jobs, plan)}
    return forward, [job for job in plan.order if job in awaited]


def _numbered(plan: StreamPlan) -> Iterator[tuple[Job, Mark, Mark]]:
    """Each all-reduce, bucket of gradients and GetNext, with the marks that go around it."""
    reduces = [job for job in plan.order if isinstance(job.node.op, AllReduce) or is_bucket(job.node.op)]
    takers = [job for job in plan.order if isinstance(job.node.op, GetNext)]
    for chosen, ids, label in ((reduces, LogId.ALL_REDUCE, "reduce"), (takers, LogId.GET_NEXT, "get next")):
        if len(chosen) > (limit := len(ids) // 2):
            raise InputError(
                f"the model has {len(chosen):,} {chosen[0].node.op.type_name} nodes, and log ids can number {limit:,}"
            )
        for number, (job, begin) in enumerate(zip(chosen, ids[::2], strict=False)):
            yield job, Mark(begin, f"{label} {number} start"), Mark(begin + 1, f"{label} {number} end")


def _named(jobs: Jobs, name: str, point: str) -> list[Job]:
    """The jobs that `name` names, in the graph's order, so that it means the same under every stream policy."""
    matches = [job for job in jobs.order if name == job.name or name in job.node.origin.nodes]
    if not matches:
        raise InputError(
            f"the {point} point {name!r} names no node that runs a task; `npulab inspect --tasks` lists them"
        )
    return matches


def _leads_to(earlier: Job, later: Job, jobs: Jobs) -> bool:
    followers = set(jobs.needed_by[earlier])
    for job in jobs.order:
        if job in followers:
            followers.update(jobs.needed_by[job])
    return later in followers


def _first_reader_of_input(jobs: Jobs, plan: StreamPlan) -> Job | None:
    """The first job to read the first input that any job reads, or to read what an earlier pipeline stage sends.

    Where there are micro-batches, it is the job that calls them.
    """

    def outputs_of(kind: type[Op]) -> list[Value]:
        return [value for job in plan.order if isinstance(job.node.op, kind) for value in job.node.outputs]

    if turns := next((job for job in plan.order if isinstance(job.node.op, Turns)), None):
        return turns
    readers = jobs.aliases.readers
    read = [value for value in outputs_of(GetNext) or jobs.graph.inputs if readers[value]]
    candidates = {reader for value in (*read[:1], *outputs_of(Recv)) for reader in readers[value]}
    return next((job for job in plan.order if job.node in candidates), None)


def _last_producers(jobs: Jobs, plan: StreamPlan) -> Collection[Job | None]:
    """The backward pass ends when every gradient is ready. Without training, that is when every output is."""
    return {jobs.producer(value) for value in _gradients(plan.order) or jobs.graph.outputs.values()}


def _gradients(order: Sequence[Job]) -> list[Value]:
    """The gradients as the backward pass leaves them, before any is reduced."""
    nodes = [job.node for job in order]
    if accumulated := [node.output for node in nodes if isinstance(node.op, Accumulate)]:
        return accumulated
    if called := [node.output for node in nodes if isinstance(node.op, Turns) and node.outputs]:
        return called
    if packed := [node.inputs[0] for node in nodes if isinstance(node.op, ReduceScatter) and node.op.bucket]:
        return [grad for bucket in packed for grad in bucket.inputs]
    updated = [node.op.gradient_of(node) for node in nodes if isinstance(node.op, Update)]
    buckets = [node for node in nodes if isinstance(node.op, AllReduce) and (node.op.bucket or not updated)]
    reduced = {value for node in buckets for value in node.outputs}
    return [value for node in buckets for value in node.inputs] + [value for value in updated if value not in reduced]
