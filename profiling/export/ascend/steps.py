"""Where each step's time goes: to computing, to communication that it does not hide, or to neither."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from npulab.compiler.parallel.mesh import Axis
from npulab.profiling.export.ascend.names import MODEL_ID
from npulab.profiling.export.files import CsvTable
from npulab.profiling.export.profile import Profile, ProfiledStep
from npulab.profiling.run.collectives import TimedCollective
from npulab.profiling.run.steps import TimeSpan, union_of

# fmt: off
_STEP_TRACE_TIME = (
    "Step", "Computing", "Communication(Not Overlapped)", "Overlapped", "Communication", "Free", "Stage", "Bubble",
    "Communication(Not Overlapped and Exclude Receive)", "Preparing",
)
_MILESTONES = {
    "FP Start(us)": "fp_start_ns", "BP End(us)": "bp_end_ns", "Iteration End(us)": "end_ns",
    "Iteration Time(us)": "iteration_ns", "FP to BP Time(us)": "fp_to_bp_ns", "Iteration Refresh(us)": "refresh_ns",
    "Data Aug Bound(us)": "data_wait_ns",
}
# fmt: on
_REDUCE = ("Reduce Start(us)", "Reduce Duration(us)")


@dataclass(frozen=True)
class Overlap:
    """Each list is sorted, and its spans lie apart. Computing, exposed and free together tile the step."""

    computing: list[TimeSpan]
    communication: list[TimeSpan]
    exposed: list[TimeSpan]
    free: list[TimeSpan]

    @classmethod
    def of(cls, step: ProfiledStep) -> "Overlap":
        computing = union_of(map(TimeSpan.of, step.kernels))
        communication = _communicating(step, step.collectives)
        free = _without([step.span], union_of(computing + communication))
        return cls(computing, communication, _without(communication, computing), free)


def _communicating(step: ProfiledStep, collectives: Sequence[TimedCollective]) -> list[TimeSpan]:
    """The time in `collectives`. A stage posts its transfers early, so their waits count only while it is idle."""
    within_stage = (each.span for each in step.collectives if each.task.axis != Axis.PP)
    working = union_of([*map(TimeSpan.of, step.kernels), *within_stage])
    waiting = _without(union_of(each.span for each in collectives), working)
    busy = (TimeSpan.of(each.task) if each.task.axis == Axis.PP else each.span for each in collectives)
    return union_of([*waiting, *busy])


def step_trace_time(profile: Profile) -> CsvTable:
    return CsvTable(_STEP_TRACE_TIME, ((step.number, *(ns / 1000 for ns in _split(step))) for step in profile.steps))


def _split(step: ProfiledStep) -> Sequence[int]:
    overlap = Overlap.of(step)
    receiving = _communicating(step, [each for each in step.collectives if each.receives])
    communication, exposed, bubble = _length(overlap.communication), _length(overlap.exposed), _length(receiving)
    first_work = min((span.start for span in overlap.computing + overlap.communication), default=step.span.end)
    return (
        _length(overlap.computing),
        exposed,
        communication - exposed,
        communication,
        _length(overlap.free),
        _length([step.span]) - bubble,
        bubble,
        _length(_without(overlap.exposed, receiving)),
        first_work - step.span.start,
    )


def step_trace(profile: Profile) -> CsvTable:
    reduces = max((len(step.metrics["reduce_ns"]) for step in profile.steps), default=0)

    def row(step: ProfiledStep) -> Iterator[float | None]:
        yield from (profile.rank, step.number)
        yield from (_microseconds(step.metrics[key]) for key in _MILESTONES.values())
        yield MODEL_ID
        for _, *times in zip_longest(range(reduces), step.metrics["reduce_start_ns"], step.metrics["reduce_ns"]):
            yield from map(_microseconds, times)

    header = "Device_id", "Iteration ID", *_MILESTONES, "Model ID", *_REDUCE * reduces
    return CsvTable(header, (list(row(step)) for step in profile.steps))


def _microseconds(ns: int | None) -> float | None:
    return None if ns is None else ns / 1000


def _length(spans: Iterable[TimeSpan]) -> int:
    return sum(end - start for start, end in spans)


def _without(spans: Sequence[TimeSpan], holes: Sequence[TimeSpan]) -> list[TimeSpan]:
    """What `holes` leave of `spans`. Both are unions."""
    left: list[TimeSpan] = []
    ahead = list(reversed(holes))
    for start, end in spans:
        while ahead and ahead[-1].start < end:
            left.append(TimeSpan(start, ahead[-1].start))
            start = max(start, ahead[-1].end)
            if ahead[-1].end > end:  # it may cut the next span too
                break
            ahead.pop()
        left.append(TimeSpan(start, end))
    return [span for span in left if span.start < span.end]
