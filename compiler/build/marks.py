"""Where the marks go whose log ids cut a step into its phases."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.build.streams import StreamPlan
from npulab.compiler.graph import Value
from npulab.compiler.ops.collectives import AllReduce
from npulab.compiler.ops.storage import GetNext
from npulab.compiler.ops.training import Update
from npulab.compiler.options import BuildOptions
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import LogId, Mark

Entry: TypeAlias = Job | Mark
"""A mark is an entry of its own if it may have to wait for other streams."""

START = Mark(LogId.MODEL_START, "model start")
BP_END = Mark(LogId.BP_END, "bp end")
END = Mark(LogId.ITERATION_END, "iteration end")


@dataclass(frozen=True)
class MarkedPlan:
    """A stream plan in which everything follows `START` and precedes `END`, both on stream 0."""

    order: tuple[Entry, ...]
    stream: Mapping[Entry, int]
    needs: Mapping[Entry, Sequence[Entry]]
    before: Mapping[Entry, Sequence[Mark]]
    after: Mapping[Entry, Sequence[Mark]]


def place_marks(jobs: Jobs, plan: StreamPlan, options: BuildOptions) -> MarkedPlan:
    order: list[Entry] = [START, *plan.order, END]
    stream: dict[Entry, int] = dict.fromkeys((START, END), 0)
    stream.update(plan.stream.items())
    needs: dict[Entry, Sequence[Entry]] = {START: ()} | {job: jobs.needs[job] or (START,) for job in plan.order}
    before: defaultdict[Entry, list[Mark]] = defaultdict(list)
    after: defaultdict[Entry, list[Mark]] = defaultdict(list, {END: [Mark(LogId.MODEL_END, "model end")]})

    forward = _named(plan, options.fp_point, "fp")[0] if options.fp_point else _first_reader_of_input(jobs, plan)
    if forward:
        before[forward].append(Mark(LogId.FP_START, "fp start"))
    awaited: Collection[Job | None] = (
        {_named(plan, options.bp_point, "bp")[-1]} if options.bp_point else _last_producers(jobs, plan)
    )
    if backward := [job for job in plan.order if job in awaited or job is forward]:
        if options.bp_point and backward[-1] not in awaited:
            raise InputError(f"the bp point {options.bp_point!r} runs before the fp point {backward[-1].name!r}")
        order.insert(order.index(backward[-1]) + 1, BP_END)
        stream[BP_END], needs[BP_END] = stream[backward[-1]], backward
    for kind, ids, label in ((AllReduce, LogId.ALL_REDUCE, "reduce"), (GetNext, LogId.GET_NEXT, "get next")):
        for number, job in enumerate(job for job in plan.order if isinstance(job.node.op, kind)):
            if 2 * number >= len(ids):
                raise InputError(
                    f"the model has more than {len(ids) // 2:,} {kind.__name__} nodes, which log ids cannot number"
                )
            before[job].append(Mark(ids[2 * number], f"{label} {number} start"))
            after[job].append(Mark(ids[2 * number + 1], f"{label} {number} end"))

    followed = {need for earlier in needs.values() for need in earlier}
    last = {stream[entry]: entry for entry in order[:-1]}
    needs[END] = [entry for entry in last.values() if entry not in followed]
    return MarkedPlan(tuple(order), stream, needs, dict(before), dict(after))


def _named(plan: StreamPlan, name: str, point: str) -> list[Job]:
    matches = [job for job in plan.order if name == job.name or name in job.node.origin.nodes]
    if not matches:
        raise InputError(
            f"the {point} point {name!r} names no node that runs a task; `npulab inspect --tasks` lists them"
        )
    return matches


def _first_reader_of_input(jobs: Jobs, plan: StreamPlan) -> Job | None:
    """The forward pass starts with the first job to read the first input that any job reads."""
    dequeued = [value for job in plan.order if isinstance(job.node.op, GetNext) for value in job.node.outputs]
    for value in dequeued or jobs.graph.inputs:
        if readers := set(jobs.aliases.readers[value]):
            return next(job for job in plan.order if job.node in readers)
    return None


def _last_producers(jobs: Jobs, plan: StreamPlan) -> Collection[Job | None]:
    """The backward pass ends when every gradient is ready. Without training, that is when every output is."""
    return {jobs.producer(value) for value in _gradients(plan.order) or jobs.graph.outputs.values()}


def _gradients(order: Sequence[Job]) -> list[Value]:
    """As the backward pass leaves them, before any is reduced."""
    nodes = [job.node for job in order]
    updated = [node.op.gradient_of(node) for node in nodes if isinstance(node.op, Update)]
    buckets = [node for node in nodes if isinstance(node.op, AllReduce) and (node.op.bucket or not updated)]
    reduced = {value for node in buckets for value in node.outputs}
    return [value for node in buckets for value in node.inputs] + [value for value in updated if value not in reduced]
