from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npulab
from npulab.profiling.render.text.runs import describe_run
from npulab.profiling.run.steps import step_times, step_trace
from npulab.simulator.trace import SCHEMAS
from tests.support.devices import device_with
from tests.support.training import batch_of, mark_times, mlp, rows_of

TWO_ITERATIONS = "0@0 2@10 10000@50 10001@70 3@80 10002@80 10003@100 4@110 2@125 3@195 4@225"


def table(*ranks):
    """Each rank is its marks, as `id@time`, and the spans of its kernels."""
    rows = []
    for rank, (marks, kernels) in enumerate(ranks):
        for log_id, time in (map(int, mark.split("@")) for mark in marks.split()):
            rows.append({"rank": rank, "kind": "mark", "log_id": log_id, "start_ns": time, "end_ns": time})
        rows += [{"rank": rank, "kind": "kernel", "start_ns": start, "end_ns": end} for start, end in kernels]
    return pa.Table.from_pylist([row | {"task": task} for task, row in enumerate(rows)], SCHEMAS["tasks"])


def figures(marks, *columns, kernels=()):
    return [tuple(step[f"{name}_ns"] for name in columns) for step in step_trace(table((marks, kernels))).to_pylist()]


def test_log_ids_alone_give_each_iterations_phases():
    assert figures(TWO_ITERATIONS, "iteration", "fp_to_bp", "refresh", "data_wait", "reduce") == [
        (110, 70, 30, None, [20, 20]),
        (115, 70, 30, 15, []),
    ]


def test_a_reduce_is_hidden_while_a_kernel_runs():
    assert figures(TWO_ITERATIONS, "hidden", "exposed", kernels=[(10, 80)]) == [(20, 20), (0, 0)]


@given(st.lists(st.tuples(st.integers(0, 110), st.integers(0, 30)), max_size=8))
def test_kernels_that_overlap_hide_each_nanosecond_once(starts_and_lengths):
    kernels = [(start, start + length) for start, length in starts_and_lengths]
    hidden = sum(any(start <= time < end for start, end in kernels) for time in (*range(50, 70), *range(80, 100)))
    assert figures(TWO_ITERATIONS, "hidden", "exposed", kernels=kernels)[0] == (hidden, 40 - hidden)


def test_only_a_ranks_own_kernels_hide_its_reduces():
    steps = step_trace(table((TWO_ITERATIONS, []), (TWO_ITERATIONS, [(0, 60)])))
    assert steps["hidden_ns"].to_pylist() == [0, 0, 10, 0]


def test_a_step_lasts_as_long_as_on_its_slowest_rank():
    assert step_times(step_trace(table(("0@0 4@10 4@40 1@40", []), ("0@0 4@20 4@40 1@40", [])))) == [20, 30]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ("0@0 2@10 4@50 1@50", [(50, None, None, None)]),
        ("0@0 3@10 4@50 1@50", [(50, None, 40, None)]),
        ("0@0 2@10 3@30 1@50", [(50, 20, 20, None)]),
        ("0@0 4@50 1@55 0@70 2@75 3@80 4@90 1@90", [(50, None, None, None), (20, 5, 10, 25)]),
        ("", []),
    ],
    ids=["no bp", "no fp", "no iteration end", "two executions", "no marks"],
)
def test_a_figure_whose_mark_is_missing_is_none(marks, expected):
    assert figures(marks, "iteration", "fp_to_bp", "refresh", "data_wait") == expected


@pytest.mark.parametrize("marks", ["2@10 4@20", "0@5 4@5", "0@0 2@10", "0@0", "0@0 4@10 2@20", "0@0 2@5 0@10 4@20"])
def test_an_iteration_without_a_start_an_end_or_a_length_is_an_error(marks):
    with pytest.raises(npulab.ScheduleError, match="iteration"):
        figures(marks)


CASES = {
    "auto": {},
    "engine": {"streams": "engine"},
    "single": {"streams": "single"},
    "jitter": {"jitter": 3},
    "slow input": {"input_rate": 100},
}


@pytest.fixture(scope="module", params=CASES.values(), ids=CASES)
def run(request):
    return npulab.train(mlp(4), batch_of(), ranks=2, steps=3, bucket_mb=0.0005, **request.param)


def test_an_iteration_is_exactly_its_data_wait_its_passes_and_its_refresh(run):
    later = [step for step in run.steps.to_pylist() if step["step"]]
    assert len(later) == 4
    for step in later:
        assert step["iteration_ns"] == step["data_wait_ns"] + step["fp_to_bp_ns"] + step["refresh_ns"]


def test_every_begin_has_its_end_and_the_phases_come_in_order(run):
    for step in range(3):
        times = mark_times(run, 1, step)
        assert len(rows_of(run, 1, step, kind="mark")) == len(times) == 11
        assert times[0] <= times[2] <= times[3] <= times[4] <= times[1]
        assert all(times[begin] <= times[begin + 1] for begin in (10_000, 10_002, 20_000))


def test_no_stream_runs_two_tasks_at_once_and_no_consumer_starts_early(run):
    rows = rows_of(run, step=1)
    for stream in {row["stream"] for row in rows}:
        own = sorted((row for row in rows if row["stream"] == stream), key=lambda row: row["task"])
        assert all(earlier["end_ns"] <= later["start_ns"] for earlier, later in pairwise(own))
    named = {row["name"]: row for row in rows if row["op"]}
    assert all(named[e["before"]]["end_ns"] <= named[e["after"]]["start_ns"] for e in run.trace.edges.to_pylist())


def test_the_bytes_that_are_touched_lie_within_the_plan(run):
    touched = [access for access in run.accesses.to_pylist() if access["pool"] == "p2p"]
    extent = max(access["address"] + access["size"] for access in touched) - min(a["address"] for a in touched)
    assert 0 < extent <= run.summary["memory"]["p2p"]
    assert run.summary["violations"] == []


@pytest.mark.parametrize("slowness", [0.5, 3])
def test_the_slower_of_host_and_device_sets_the_pace(slowness):
    usual = npulab.train(mlp(8), batch_of(), steps=3).summary["step_ns"][-1]
    run = npulab.train(mlp(8), batch_of(), steps=4, input_rate=1e9 / (slowness * usual))
    assert run.summary["step_ns"][-1] == max(1, slowness) * usual
    assert (run.steps["data_wait_ns"][-1].as_py() > usual) == (slowness > 1)
    assert ("input-bound" in describe_run(run, Path("run"))) == (slowness > 1)


def test_an_iteration_is_exactly_its_phases_when_the_main_stream_is_split():
    run = npulab.train(mlp(4), batch_of(), steps=2, streams="single", device=device_with(task_slots=64))
    step = run.steps.to_pylist()[-1]
    assert step["iteration_ns"] == step["data_wait_ns"] + step["fp_to_bp_ns"] + step["refresh_ns"]
