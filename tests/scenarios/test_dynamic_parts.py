"""Known parts of dynamic models, and branches and loops that the host steers."""

import numpy as np
import onnx
import pytest

import npulab
from tests.support.builds import copies_in_step, host_waits, ran
from tests.support.onnx_models import floats, onnx_model

KNOWN = "a = Relu(z)  b = Neg(a)  c = Exp(b)  d = Add(c, z)"
OPEN = {"input_shapes": "x:-1,4", "inputs": [{"x": floats(rows, 4), "z": floats(1, 4, seed=rows)} for rows in (2, 6)]}
FLAGGED = OPEN | {"inputs": [each | {"flag": np.array(flag)} for each in OPEN["inputs"] for flag in (True, False)]}


def of(body, outputs="float[?,?] y", more="", **weights):
    return onnx_model(f"g (float[n,4] x, float[1,4] z{more}) => ({outputs}) {{ {body} }}", **weights)


def branching(then, otherwise, before="", condition="flag", type="float[?,?]", **weights):
    branches = f"then_branch = t () => ({type} t) {{ {then} }}, else_branch = e () => ({type} e) {{ {otherwise} }}"
    return of(f"{before}  y = If({condition}) <{branches}>", f"{type} y", ", bool flag", **weights)


def launches(run):
    return [name for name in ran(run, "notify_record", stream=-1) if name not in ("launch", "fp start", "end")]


def test_each_known_part_is_one_launch(proven):
    source = of(
        f"{KNOWN}  e = Add(x, d)  f = ReduceMax(e, rows)  g = Tanh(f)  h = Neg(g)  i = Exp(h)  y = Abs(i)", rows=[0]
    )
    proof = proven(source, **OPEN)
    assert launches(proof.runs[0]) == ["submodel 0", "e", "f", "submodel 1"]
    assert [part.nodes for part in proof.model.submodels] == [4, 4]


def test_a_known_part_gives_a_result_its_own_input_and_a_constant(proven):
    source = of(
        f"{KNOWN}  same = Identity(z)  k = Neg(w)  y = Add(x, d)",
        "float[?,4] y, float[1,4] d, float[1,4] same, float[2] k",
        w=np.float32([1, 2]),
    )
    assert [port.name for port in proven(source, **OPEN).model.submodels[0].outputs] == ["d", "same"]


def test_a_dynamic_model_may_give_constants_alone(proven):
    assert ran(proven(of("y = Neg(w)", "float[2] y", w=np.float32([1, 2])), **OPEN).runs[0], "kernel") == []


@pytest.mark.parametrize("static_ops", [4, -1])
def test_a_known_part_and_the_host_update_the_same_variable(proven, static_ops):
    source = of(
        """v = npulab.Variable<initial = float[1,4] {1, 2, 3, 4}>()
        a = Abs(z)  b = Neg(a)  c = Add(v, b)  once = npulab.Assign(v, c)
        scaled = Mul(x, once)  top = ReduceMax(scaled, rows)  y = npulab.Assign(once, top)""",
        rows=[0],
    )
    state = [np.float32([[1, 2, 3, 4]])]

    def reference(x, z):
        state.append((x * (state[-1] - abs(z))).max(0, keepdims=True))
        return {"y": state[-1]}

    proof = proven(source, reference, static_ops=static_ops, **OPEN)
    assert len(proof.model.submodels) == (static_ops > 0)
    np.testing.assert_allclose(proof.runtime.variables()["v"], state[-1], rtol=1e-6)


def test_a_known_part_reads_external_weights(tmp_path):
    weights = floats(4, 4)
    onnx.save(
        of(f"{KNOWN}  e = MatMul(d, w)  y = Add(x, e)", w=weights),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        size_threshold=0,
    )
    x, z = OPEN["inputs"][0].values()
    run = npulab.run(tmp_path / "m.onnx", {"x": x, "z": z}, input_shapes="x:-1,4")
    np.testing.assert_allclose(run.outputs["y"], x + (np.exp(-z.clip(0)) + z) @ weights, atol=1e-5)
    assert launches(run) == ["submodel 0", "y"]


def test_only_the_branch_that_the_host_chooses_is_worked_out(proven):
    source = branching(
        "t = Shape(x)", "s = Shape(x)  rank = Size(s)  e = Unsqueeze(rank, zero)", type="int64[?]", zero=[0]
    )
    taken, other, *_ = proven(source, **FLAGGED).runs
    assert [ran(run, "host", op="Shape") + ran(run, "kernel") for run in (taken, other)] == [["t"], []]


def test_branches_of_different_ranks_give_the_exact_shape_at_run_time(proven):
    source = branching("t = Relu(x)", "e = ReduceSum<keepdims=0>(x, rows)", rows=[0])
    for graph in (source.graph, *(branch.g for branch in source.graph.node[0].attribute)):
        graph.output[0].type.tensor_type.ClearField("shape")
    proof = proven(source, inputs=FLAGGED["inputs"][:2], input_shapes="x:2,4")
    assert [run.summary["shapes"]["outputs"]["y"] for run in proof.runs] == ["f32[2,4]", "f32[4]"]


def test_a_branch_on_a_shape_needs_no_wait(proven):
    source = branching("t = Relu(r)", "e = Neg(r)", "r = Exp(x)  size = Size(r)  few = Less(size, ten)", "few", ten=10)
    small, _, large, _ = proven(source, **FLAGGED).runs
    assert [(ran(run, "kernel"), host_waits(run)) for run in (small, large)] == [(["r", "t"], []), (["r", "e"], [])]


def test_a_branch_on_a_device_value_waits_once(proven):
    source = branching("t = Relu(x)", "e = Neg(x)", "off = Not(flag)", "off")
    assert [host_waits(run) for run in proven(source, **FLAGGED).runs] == [["off"]] * 4


def test_known_branches_with_several_outputs_are_submodels(proven):
    source = of(
        f"""p, q = If(flag) <
            then_branch = t () => (float[1,4] d, float[1,4] b) {{ {KNOWN} }},
            else_branch = e () => (float[1,4] h, float[1,4] i) {{ f = Abs(z)  g = Sqrt(f)  h = Neg(g)  i = Tanh(h) }}
        >
        y = Sum(x, p, q)""",
        more=", bool flag",
    )
    proof = proven(source, **FLAGGED)
    assert sorted(launches(run)[0] for run in proof.runs[:2]) == ["submodel 0", "submodel 1"]


def test_a_host_branch_and_a_device_branch_both_reach_a_kernel(proven):
    source = branching(
        "s = Shape<end=1>(x)  t = Cast<to=1>(s)", "e = ReduceMax<keepdims=0>(z, last)", type="float[1]", last=[1]
    )
    source.graph.node.append(onnx.helper.make_node("Mul", ["x", "y"], ["scaled"]))
    source.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("scaled", onnx.TensorProto.FLOAT, None))
    assert [copies_in_step(run) for run in proven(source, **FLAGGED).runs[:2]] == [["upload t"], []]


@pytest.mark.parametrize("streams", ["auto"])
def test_a_host_shape_reaches_the_cpu_stream_through_an_event(proven):
    source = of("s = Shape<end=1>(x)  n = Cast<to=11>(s)  w = Cast<to=11>(x)  y = Div(w, n)", "double[?,4] y")
    run = proven(source, **OPEN).runs[0]
    assert (ran(run, "kernel", stream=1), ran(run, "copy", stream=0)) == (["w", "y"], ["upload n"])
    assert ran(run, "event_wait", stream=1) == ["model start", "value of n"]


@pytest.mark.parametrize("streams", ["engine"])
def test_a_submodels_side_streams_start_with_it_and_end_before_its_readers(proven):
    source = of("a = Cast<to=11>(z)  b = Relu(z)  c = Cast<to=1>(a)  d = Add(b, c)  y = Add(x, d)")
    run = proven(source, **OPEN).runs[0]
    tasks = {(task["kind"], task["name"]): task for task in run.tasks.to_pylist()}
    kernels = [tasks["kernel", name] for name in "abcd"]
    assert len({task["stream"] for task in kernels}) == 2
    assert min(task["start_ns"] for task in kernels) >= tasks["notify_record", "submodel 0"]["end_ns"]
    assert max(task["end_ns"] for task in kernels) <= tasks["kernel", "y"]["start_ns"]
