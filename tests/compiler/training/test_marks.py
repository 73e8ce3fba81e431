import pytest

import npulab
from npulab.simulator.program.tasks import LogId
from tests.support.training import batch_of, mark_times, mlp, rows_of

POLICIES = ["auto", "engine", "single"]
TWO_REDUCES = """
    x = Input(type=f32[64])
    batch = GetNext(x)
    f = Exp(batch)
    g1, rest = Split(f, split=(32, 32))
    g2 = Neg(rest)
    r0 = AllReduce(g1, groups=((0, 1),))
    r1 = AllReduce(g2, groups=((0, 1),))
    u = Add(r0, r1)
    return u
"""


def story(run, stream=0):
    """A stream's marks, as their log ids, between the names of its tasks."""
    rows = (row for row in rows_of(run, stream=stream) if row["op"] or row["kind"] == "mark")
    return [row["log_id"] if row["kind"] == "mark" else row["name"] for row in rows if row["op"] != "Copy"]


def test_marks_go_around_the_queue_the_passes_and_each_reduce():
    run = npulab.run(npulab.parse_graph(TWO_REDUCES), streams="single")
    passes = [0, 20_000, "batch", 20_001, 2, "f", "g1", "g2", 3]
    assert story(run) == [*passes, 10_000, "r0", 10_001, 10_002, "r1", 10_003, "u", 4, 1]


def test_marks_follow_their_reduce_to_its_stream():
    run = npulab.run(npulab.parse_graph(TWO_REDUCES), streams="engine")
    stream = rows_of(run, op="AllReduce")[0]["stream"]
    assert story(run, stream) == [10_000, "r0", 10_001, 10_002, "r1", 10_003]


def test_without_reduces_the_backward_pass_ends_with_the_outputs():
    graph = npulab.parse_graph("x = Input(type=f32[4])\na = Exp(x)\nb = Neg(a)\nreturn b")
    assert story(npulab.run(graph, disable_passes="all")) == [0, 2, "a", "b", 3, 4, 1]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("streams", POLICIES)
def test_the_backward_pass_ends_only_when_every_gradient_is_ready(streams, ranks):
    run = npulab.train(mlp(3), batch_of(), ranks=ranks, streams=streams, bucket_mb=0)
    last = max(row["end_ns"] for row in rows_of(run, kind="kernel") if "/grad" in row["name"])
    assert last <= mark_times(run)[3] < mark_times(run)[4]


@pytest.mark.parametrize("streams", POLICIES)
def test_named_points_are_the_first_and_last_tasks_of_their_nodes(streams):
    run = npulab.train(mlp(3), batch_of(), fp_point="product1", bp_point="tanh1", streams=streams)
    times, kernels = mark_times(run), rows_of(run, kind="kernel")
    assert times[2] == min(row["start_ns"] for row in kernels if "product1" in row["nodes"])
    assert times[3] == max(row["end_ns"] for row in kernels if "tanh1" in row["nodes"])
    assert run.summary["violations"] == []


@pytest.mark.parametrize(("option", "automatic"), [("fp_point", 3), ("bp_point", 2)])
def test_one_point_may_be_named_while_the_other_stays_automatic(option, automatic):
    plain, named = (mark_times(npulab.train(mlp(), batch_of(), streams="single", **o)) for o in ({}, {option: "sum1"}))
    assert [log_id for log_id in plain if plain[log_id] != named[log_id]] == [5 - automatic]


@pytest.mark.parametrize("streams", POLICIES)
def test_points_on_independent_branches_keep_their_order_under_every_policy(streams):
    graph = npulab.parse_graph("x = Input(type=f32[4])\na = Exp(x)\nb = Neg(x)\nreturn a, b")
    run = npulab.run(graph, fp_point="b", bp_point="a", streams=streams)
    assert mark_times(run)[2] <= mark_times(run)[3]
    assert run.summary["violations"] == []


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ({"fp_point": "c"}, "the fp point 'c' names no node"),
        ({"bp_point": "c"}, "the bp point 'c' names no node"),
        ({"fp_point": "b", "bp_point": "a"}, "the bp point 'a' runs before the fp point 'b'"),
    ],
)
def test_a_point_that_makes_no_sense_is_an_error(points, message):
    graph = npulab.parse_graph("x = Input(type=f32[4])\na = Exp(x)\nb = Neg(a)\nreturn b")
    with pytest.raises(npulab.InputError, match=message):
        npulab.compile(graph, disable_passes="all", **points)


def test_more_reduces_than_log_ids_can_number_is_an_error(monkeypatch):
    monkeypatch.setattr(LogId, "ALL_REDUCE", range(10_000, 10_006))
    with pytest.raises(npulab.InputError, match="has 4 AllReduce nodes, and log ids can number 3"):
        npulab.train(mlp(), batch_of(), ranks=2, bucket_mb=0)
