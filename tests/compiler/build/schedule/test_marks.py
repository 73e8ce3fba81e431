"""The marks that cut a step of inference into its phases."""

import pytest

import npulab
from npulab.simulator.program.tasks import Kernel, Mark
from tests.support.builds import STREAM_POLICIES, branching_model, unoptimised

CHAIN = npulab.parse_graph("""
    x = Input(type=f32[8])
    a = Relu(x)
    b = Tanh(a)
    c = Neg(b)
    return c
""")


def marks_and_kernels(model):
    tasks = (task for task in model.tasks() if isinstance(task, Mark | Kernel))
    return [task.log_id if isinstance(task, Mark) else task.name for task in tasks]


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ({}, [0, 2, "a", "b", "c", 3, 4, 1]),
        ({"fp_point": "b"}, [0, "a", 2, "b", "c", 3, 4, 1]),
        ({"bp_point": "b"}, [0, 2, "a", "b", 3, "c", 4, 1]),
        ({"fp_point": "b", "bp_point": "b"}, [0, "a", 2, "b", 3, "c", 4, 1]),
    ],
)
def test_marks_enclose_the_first_and_last_nodes_or_those_that_are_named(points, expected):
    assert marks_and_kernels(unoptimised(CHAIN, **points)) == expected


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ({"fp_point": "z"}, "fp point 'z' names no node"),
        ({"bp_point": "z"}, "bp point 'z' names no node"),
        ({"fp_point": "c", "bp_point": "a"}, "bp point 'a' runs before the fp point 'c'"),
    ],
)
def test_a_point_that_cannot_be_marked_is_an_error(points, message):
    with pytest.raises(npulab.InputError, match=message):
        unoptimised(CHAIN, **points)


def test_without_an_input_there_is_no_forward_mark_and_the_others_stay():
    graph = npulab.parse_graph("y = RandomNormal(shape=(4,))\nreturn y")
    assert marks_and_kernels(unoptimised(graph)) == [0, "y", 3, 4, 1]


@pytest.mark.parametrize("jitter", range(3))
@pytest.mark.parametrize("streams", STREAM_POLICIES)
def test_on_any_streams_the_marks_come_in_order_and_the_step_spans_every_kernel(streams, jitter):
    run = npulab.run(branching_model(rows=512), streams=streams, jitter=jitter, timing_only=True)
    rows = run.tasks.to_pylist()
    at = {row["log_id"]: row["start_ns"] for row in rows if row["kind"] == "mark"}
    kernels = [row for row in rows if row["kind"] == "kernel"]
    assert at[0] <= at[2] < at[3] <= at[4] <= at[1]
    assert at[0] <= min(row["start_ns"] for row in kernels)
    assert max(row["end_ns"] for row in kernels) <= at[3]
    assert run.summary["step_ns"] == [at[4] - at[0]]
