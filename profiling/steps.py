"""The step trace: iterations and their phases, from log ids alone. A figure whose mark is missing is None, never 0."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.errors import ScheduleError
from npulab.simulator.tasks import LogId
from npulab.simulator.tensors import Array

_TIME, _TIMES = pa.int64(), pa.list_(pa.int64())
# fmt: off
SCHEMA = pa.schema({
    "rank": pa.int32(), "step": pa.int32(), "start_ns": _TIME, "end_ns": _TIME, "iteration_ns": _TIME,
    "fp_start_ns": _TIME, "bp_end_ns": _TIME, "fp_to_bp_ns": _TIME, "refresh_ns": _TIME, "data_wait_ns": _TIME,
    "get_next_start_ns": _TIMES, "get_next_ns": _TIMES, "reduce_start_ns": _TIMES, "reduce_ns": _TIMES,
    "hidden_ns": _TIME, "exposed_ns": _TIME,
})
# fmt: on


class Span(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True)
class _Iteration:
    span: Span
    marks: Mapping[int, int]
    previous_end: int | None

    def pairs(self, ids: range) -> list[Span]:
        begins = sorted(
            log_id for log_id in self.marks if log_id in ids and not log_id % 2 and log_id + 1 in self.marks
        )
        return [Span(self.marks[begin], self.marks[begin + 1]) for begin in begins]


def step_trace(tasks: pa.Table) -> pa.Table:
    """A row for each iteration of each rank."""
    marks = tasks.filter(pc.field("kind") == "mark").sort_by(
        [(key, "ascending") for key in ("rank", "start_ns", "task")]
    )
    kernels = tasks.filter(pc.field("kind") == "kernel").select(["rank", "start_ns", "end_ns"])
    rows = []
    for rank, logged in groupby(
        marks.select(["rank", "log_id", "start_ns"]).to_pylist(), key=lambda mark: mark["rank"]
    ):
        own = kernels.filter(pc.field("rank") == rank)
        computing = _Coverage(own["start_ns"].to_numpy(), own["end_ns"].to_numpy())
        for step, iteration in enumerate(_iterations((mark["log_id"], mark["start_ns"]) for mark in logged)):
            rows.append({"rank": rank, "step": step, **_metrics(iteration, computing)})
    return pa.Table.from_pylist(rows, SCHEMA)


def step_times(steps: pa.Table) -> list[int]:
    """Each step lasts as long as it does on its slowest rank."""
    slowest = steps.group_by("step").aggregate([("iteration_ns", "max")]).sort_by("step")
    return list(slowest["iteration_ns_max"].to_pylist())


def _iterations(marks: Iterable[tuple[int, int]]) -> Iterator[_Iteration]:
    """One starts with its execution or where the last ended. It ends at id 4, or with an execution that has no 4."""
    start: int | None = None
    previous_end: int | None = None
    seen: dict[int, int] = {}
    ended_one = False
    for log_id, time in marks:
        if log_id == LogId.MODEL_START:
            start, seen, ended_one = time, {}, False
        elif log_id == LogId.ITERATION_END or (log_id == LogId.MODEL_END and not ended_one):
            if start is None or time == start:
                raise ScheduleError(f"the iteration that ends at {time} ns has no start, or no length")
            yield _Iteration(Span(start, time), seen, previous_end)
            start, previous_end, seen, ended_one = time, time, {}, True
        elif log_id != LogId.MODEL_END:
            seen[log_id] = time
        if log_id == LogId.MODEL_END:
            start = None
    if seen or (start is not None and not ended_one):
        raise ScheduleError("the last iteration has no end")


def _metrics(iteration: _Iteration, computing: "_Coverage") -> dict[str, Any]:
    start, end = iteration.span
    forward, backward = iteration.marks.get(LogId.FP_START), iteration.marks.get(LogId.BP_END)
    reads, reduces = iteration.pairs(LogId.GET_NEXT), iteration.pairs(LogId.ALL_REDUCE)
    hidden = sum(map(computing.within, reduces))
    return {
        "start_ns": start,
        "end_ns": end,
        "iteration_ns": end - start,
        "fp_start_ns": forward,
        "bp_end_ns": backward,
        "fp_to_bp_ns": _between(forward, backward),
        "refresh_ns": _between(backward, end),
        "data_wait_ns": _between(iteration.previous_end, forward),
        "get_next_start_ns": [span.start for span in reads],
        "get_next_ns": _lengths(reads),
        "reduce_start_ns": [span.start for span in reduces],
        "reduce_ns": _lengths(reduces),
        "hidden_ns": hidden,
        "exposed_ns": sum(_lengths(reduces)) - hidden,
    }


def _between(start: int | None, end: int | None) -> int | None:
    return None if start is None or end is None else end - start


def _lengths(spans: Sequence[Span]) -> list[int]:
    return [span.end - span.start for span in spans]


class _Coverage:
    """The union of some spans."""

    def __init__(self, starts: Array, ends: Array) -> None:
        order = np.argsort(starts)
        self._ends = np.maximum.accumulate(np.concatenate(([0], ends[order])))
        self._starts = np.maximum(starts[order], self._ends[:-1])
        self._total = np.concatenate(([0], np.cumsum(self._ends[1:] - self._starts)))

    def within(self, span: Span) -> int:
        return self._until(span.end) - self._until(span.start)

    def _until(self, time: int) -> int:
        begun = np.searchsorted(self._starts, time, side="right")
        return int(self._total[begun] - max(0, self._ends[begun] - time))
