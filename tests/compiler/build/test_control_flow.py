"""Branches and loops on the device: ONNX's forms, limits, timing-only runs, and what the checker sees."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab import ops
from npulab.simulator.program.tasks import Jump, Record, Wait, relocated
from tests.support.builds import data_tasks, ran, unoptimised, with_tasks
from tests.support.devices import device_with
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

HALVING = onnx_model(
    """g (float[2000] x) => (float[2000] y) {
        ["halve"] y = Loop<body=b(int64 i, bool going, float[2000] v) => (bool more, float[2000] half) {
            half = Mul(v, factor)  top = ReduceMax<keepdims=0>(half)  more = Greater(top, factor)
        }>("", yes, x)
    }""",
    factor=np.float32(0.5),
    yes=True,
)
BRANCHING = onnx_model(
    """g (float[2000] x) => (float[2000] y) {
        total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
        ["pick"] y = If<then_branch=t() => (float[2000] a) { a = Exp(x) }, else_branch=e() => (float[2000] b) {
            wide = Cast<to=11>(x)  negated = Neg(wide)  narrow = Cast<to=1>(negated)
            bent = Tanh(x)  b = Add(narrow, bent)
        }>(positive)
    }""",
    zero=np.float32(0),
)
STEP = "(int64 i, bool going, float[3] v) => (bool more, float[3] next, float[3] seen) { more = Identity(going)"
SCAN = "body=b(float[] sum, float[] row) => (float[] next, float[] seen) { next = Add(sum, row)  seen = Neg(next) }"


@pytest.mark.parametrize(
    "nodes",
    [
        f'y, z = Loop<body=b{STEP} next = Mul(v, x)  seen = Neg(v) }}>(four, "", x)',
        f"y, z = Loop<body=b{STEP} f = Cast<to=1>(i)  next = Add(v, f)  seen = Identity(x) }}>(four, yes, x)",
        f"y, z = Scan<num_scan_inputs=1, {SCAN}>(x, rows)",
        f"y, z = Scan<num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[-1], {SCAN}>(x, rows)",
        f"""t = Transpose(rows)
        y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_directions=[1], {SCAN}>(x, t)""",
        """y, z = Loop<body=b(int64 i, bool going, float[3] a, float[3] b) => (bool more, float[3] c, float[3] d) {
            more = Less(i, four)  c = Identity(b)
            d = Loop<body=inner(int64 j, bool on, float[3] v) => (bool still, float[3] w) {
                still = Identity(on)  w = Add(v, x)
            }>(i, "", a)
        }>(n, yes, x, x)""",
    ],
)
@pytest.mark.parametrize("n", [0, 3, 9])
def test_loops_and_scans_match_onnx_runtime_with_no_help_from_the_host(nodes, n):
    signature = "g (float[3] x, float[5,3] rows, int64 n) => (float[] y, float[] z)"
    source = onnx_model(f"{signature} {{ {nodes} }}", four=4, yes=True)
    inputs = {"x": floats(3), "rows": floats(5, 3), "n": np.array(n)}
    run = npulab.run(source, inputs, steps=2)
    assert_close(run.outputs, runtime_outputs(source, inputs))
    assert (run.summary["violations"], ran(run, "host")) == ([], [])


def test_a_loop_stops_at_its_limit_which_can_be_raised():
    inputs = {"x": np.full(2000, 2.0**20, np.float32)}
    with pytest.raises(npulab.InputError, match=r"the loop 'halve' has not ended after 20 trips.*raise --max-trips"):
        npulab.run(HALVING, inputs, max_trips=20)
    assert npulab.run(HALVING, inputs, max_trips=21, steps=2).outputs["y"][0] == 0.5


@pytest.mark.parametrize(
    ("source", "need", "assumption", "x"),
    [
        (HALVING, "the loop 'halve' needs the value of 'halve.trips'", "halve.trips=4", 8),
        (BRANCHING, "the branch 'pick' needs the value of 'positive'", "positive=false", -1),
    ],
)
def test_a_timing_only_run_names_the_value_that_it_lacks_and_can_be_told_it(source, need, assumption, x):
    with pytest.raises(npulab.InputError, match=f"(?s){need}.*--assume"):
        npulab.run(source, timing_only=True)
    full = npulab.run(source, {"x": np.full(2000, x, np.float32)})
    assert npulab.run(source, timing_only=True, assume=assumption).tasks.equals(full.tasks)


def test_a_timing_only_run_follows_a_counter_by_itself():
    nodes = f'y, z = Loop<body=b{STEP} next = Tanh(v)  seen = Neg(v) }}>(four, "", x)'
    source = onnx_model(f"g (float[3] x) => (float[] y, float[] z) {{ {nodes} }}", four=4)
    assert npulab.run(source, timing_only=True).tasks.equals(npulab.run(source).tasks)


def test_a_random_op_draws_afresh_in_each_trip():
    nodes = f'y, z = Loop<body=b{STEP} next = Neg(v)  seen = RandomUniformLike(v) }}>(four, "", x)'
    draws = npulab.run(onnx_model(f"g (float[3] x) => (float[] y, float[] z) {{ {nodes} }}", four=4)).outputs["z"]
    assert len(np.unique(draws)) == 12


@pytest.mark.parametrize(("shape", "sign"), [((2,), -1), ((0,), 1)])
def test_a_condition_of_many_values_holds_unless_it_is_empty(shape, sign):
    x = ops.Input("x", ())
    graph = ops.graph([x], {"y": ops.If(ops.Constant(np.zeros(shape)), x, then_branch=ops.Neg, else_branch=ops.Abs)})
    assert npulab.run(graph, {"x": 2.0}).outputs["y"] == 2 * sign


def test_a_body_too_long_for_its_parents_stream_gets_streams_of_its_own():
    def chain(x):
        for _ in range(150):
            x = ops.Neg(x)
        return x

    flag, x = ops.Input("flag", (), bool), ops.Input("x", (2,))
    graph = ops.graph([flag, x], {"y": ops.If(flag, x, then_branch=chain, else_branch=ops.Neg)})
    model = unoptimised(graph, device=device_with(task_slots=64))
    assert max(map(len, model.program.streams)) <= 64
    assert npulab.run(model, {"flag": True, "x": [1.0, 2]}, steps=2).outputs["y"].tolist() == [1, 2]


def rules(model):
    return {finding.rule for finding in npulab.check(model).violations}


def test_the_checker_finds_a_missing_wait_in_a_branch_that_a_run_does_not_take():
    model = unoptimised(BRANCHING, streams="engine")
    lost = next(task.name for task in model.tasks() if isinstance(task, Wait) and "narrow -> " in task.name)
    broken = with_tasks(model, lambda task: None if isinstance(task, Record | Wait) and task.name == lost else task)
    assert npulab.run(broken, {"x": np.ones(2000, np.float32)}).summary["violations"] == []
    assert "race" in rules(broken)


def test_the_checker_finds_a_branch_that_leaves_its_result_unwritten():
    model = unoptimised(BRANCHING)
    assert rules(with_tasks(model, lambda task: None if getattr(task, "op", "") == "Exp" else task)) >= {
        "overwritten read"
    }


def test_the_checker_finds_a_wait_for_what_only_another_branch_records():
    model = unoptimised(BRANCHING, streams="engine")
    wait = next(task for task in model.tasks() if isinstance(task, Wait) and task.name.startswith("pick/"))
    assert "deadlock" in rules(with_tasks(model, lambda task: wait if getattr(task, "op", "") == "Exp" else task))


def test_the_checker_finds_a_value_that_one_trip_does_not_hand_to_the_next():
    model = unoptimised(HALVING)
    carry = data_tasks(model)["halve/body/halve/carry half"]
    assert "overwritten read" in rules(with_tasks(model, lambda task: None if task is carry else task))


def test_the_checker_finds_a_trip_that_spoils_what_the_next_one_reads():
    model = unoptimised(HALVING, memory="unshared")
    tasks = data_tasks(model)
    state, top = tasks["halve/body/half"].reads[0], tasks["halve/body/top"].writes[0]

    def misplaced(operand):
        return replace(operand, region=state.region, offset=state.offset) if operand.tensor == top.tensor else operand

    assert rules(with_tasks(model, lambda task: relocated(task, misplaced))) & {"overwritten read", "race"}


def test_a_chain_of_nested_branches_is_checked_in_as_many_steps_as_it_has_ends():
    def nested(depth):
        def deeper(x):
            return ops.If(ops.ReduceSum(x), x, then_branch=ops.Neg, else_branch=nested(depth - 1))

        return deeper if depth else ops.Abs

    x = ops.Input("x", (2,))
    model = npulab.compile(ops.graph([x], nested(20)(x)))
    assert sum(isinstance(task, Jump) and bool(task.index) for task in model.tasks()) == 20
    assert npulab.check(model).tasks < 21 * model.counts["tasks"]
    assert "unwritten read" in rules(with_tasks(model, lambda task: None if getattr(task, "op", "") == "Abs" else task))


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("a, y = npulab.Switch(x, p)", "the output 'y' lies on one side of a Switch"),
        ("a, b = npulab.Switch(x, p)  c = Add(a, b)  y, i = npulab.Merge(a, c)", "'c' reads from sides"),
        ("a, b = npulab.Switch(x, p)  y, i = npulab.Merge(a, x)", "must come from the two sides of a Switch"),
    ],
)
def test_switches_that_do_not_pair_up_are_refused(nodes, reason):
    with pytest.raises(npulab.InputError, match=reason):
        npulab.compile(onnx_model(f"g (float[2] x, bool p) => (float[2] y) {{ {nodes} }}"))


def test_a_collective_inside_a_branch_is_refused():
    flag, x = ops.Input("flag", (), bool), ops.Input("x", (2,))
    ops.If(flag, x, then_branch=lambda x: ops.AllReduce(x, groups=[[0, 1]], name="sum"), else_branch=ops.Neg)
    with pytest.raises(npulab.InputError, match=r"'sum' \(AllReduce\) is inside a branch or loop"):
        npulab.compile(ops.graph([flag, x]))
