"""The device's own ops: what the scenarios leave out, and what each refuses."""

import numpy as np
import pytest

import npulab
from npulab import ops
from tests.support.builds import ran
from tests.support.onnx_models import floats, of_x_and_z, onnx_model

HELD = floats(3, 4)


def updated(op, value, place, **attributes):
    x, at = ops.Input("x", value.shape), ops.Input("at", np.shape(place), "i64")
    graph = ops.graph([x, at], {"y": op(ops.Variable("v", HELD), x, at, **attributes)})
    return npulab.run(graph, {"x": value, "at": place}).outputs["y"]


def test_a_slice_is_stored_in_its_block_alone():
    expected = HELD.copy()
    expected[1:3, 2:3] = floats(2, 1)
    assert updated(ops.AssignSlice, floats(2, 1), [1, 2]).tolist() == expected.tolist()


@pytest.mark.parametrize("starts", [[2, 0], [0, 4], [-1, 0]])
def test_a_slice_that_leaves_its_variable_stops_the_run(starts):
    with pytest.raises(npulab.InputError, match=r"a block of \[2, 1\] at .* leaves \[3, 4\]"):
        updated(ops.AssignSlice, floats(2, 1), starts)


@pytest.mark.parametrize(("position", "columns"), [(0, [0, 1]), (3, [3, 0]), (9, [1, 2]), (-1, [3, 0])])
def test_a_window_wraps_round_along_its_axis(position, columns):
    expected = HELD.copy()
    expected[:, columns] = floats(3, 2)
    assert updated(ops.AssignWindow, floats(3, 2), position, axis=-1).tolist() == expected.tolist()


@pytest.mark.parametrize("update", ["AssignSlice", "AssignWindow"])
def test_a_partial_update_takes_as_long_in_a_large_variable_as_in_a_small_one(update):
    def step_ns(size):
        x, at = ops.Input("x", (8,)), ops.Input("at", (1,), "i64")
        getattr(ops, update)(ops.Variable("v", np.zeros(size, np.float32)), x, at)
        return npulab.run(ops.graph([x, at], {"y": ops.Neg(x)})).summary["step_ns"]

    assert step_ns(8) == step_ns(1 << 20)


def test_a_scatter_sum_stops_the_run_at_an_index_out_of_range():
    source = onnx_model("g (int64[1,1] at, float[1] x) => (float[4] y) { y = npulab.ScatterSum<shape=[4]>(at, x) }")
    assert npulab.run(source).summary["violations"] == []
    with pytest.raises(npulab.InputError, match=r"'y'.*4"):
        npulab.run(source, {"at": [[4]], "x": [1.0]})


def test_the_overflow_flag_stays_up_from_model_to_model_until_it_is_cleared():
    def run(nodes):
        model = npulab.compile(
            onnx_model(f"g (float x) => (float y, bool up) {{ {nodes} up = npulab.ReadOverflow() }}")
        )
        with runtime.load(model) as loaded:
            return npulab.run(loaded, {"x": 100.0}).outputs["up"].item()

    runtime, clear = npulab.Runtime(), "= npulab.ClearOverflow()"
    with pytest.raises(npulab.InputError, match="never been cleared; run a ClearOverflow first"):
        run("y = Neg(x)")
    models = [f"{clear} y = Exp(x)", "y = Neg(x)", f"{clear} y = Neg(x)"]
    assert list(map(run, models)) == [True, True, False]


def test_a_fusion_can_be_written_with_the_operator_api():
    x = ops.Input("x", (3,))
    graph = ops.graph([x], [ops.Fuse(x, body=lambda a: ops.Mul(ops.Add(a, 1), a), name="y")])
    run = npulab.run(graph, {"x": [1.0, 2.0, 3.0]}, disable_passes="all")
    assert (ran(run, "kernel"), run.outputs["y"].tolist()) == (["y"], [2, 6, 12])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("AssignSlice(v, wide, pair)", r"f32\[2,4\] does not fit in f32\[2,3\]"),
        ("AssignSlice(v, row, pair)", r"f32\[3\] does not fit in f32\[2,3\]"),
        ("AssignSlice(v, x, one)", "needs an integer start for each axis"),
        ("AssignSlice(v, x, row)", "needs an integer start for each axis"),
        ("AssignSlice(wide, x, pair)", "would change the constant 'wide'"),
        ("AssignWindow(v, wide, one)", "does not fit in .* along axis 0"),
        ("AssignWindow<axis=1>(v, wide, one)", "does not fit in .* along axis 1"),
        ("AssignWindow<axis=2>(v, x, one)", "axis 2"),
        ("AssignWindow(v, x, pair)", "the position must be one integer"),
        ("ScatterSum<shape=[-1]>(one, x)", "needs a fixed shape"),
        ("ScatterSum<shape=[4]>(one, x)", r"\[2, ?3\]"),
        ("GroupedMatMulAllReduce<groups=[0,1]>(x, z, x)", "a weight for each, got 3 in all"),
        ("GroupedMatMulAllReduce<groups=[0,1]>(x, z)", r"needs \[..., m, k\] and \[..., k, n\]"),
        ("GroupedMatMulAllReduce<groups=[0,0]>(row, row)", "share no rank"),
        ("ReadOverflow(x)", "wrong inputs"),
        ("ClearOverflow()", r"it gives 0 output\(s\)"),
        ("Prefetch(x)", r"it gives 0 output\(s\)"),
        ("Fuse(x)", "takes a graph as `body`"),
        ("Fuse<body=1>(x)", "takes a graph as `body`"),
        ("Fuse<body=b(float[] a) => (float[] c) { c = Neg(a) }>(x, z)", r"takes 1 input\(s\), but is given 2"),
        ("Fuse<body=b(float[] a) => (float[] c) { c = Softmax(a) }>(x)", r"\(Softmax\), which is no elementwise"),
        ("Fuse<body=b(float[] a) => (float[] a) {}>(x)", "one result, of 1 to 16 ops"),
        ("Fuse<body=b(float[] a) => (float[] c, float[] d) { c = Neg(a) d = Abs(c) }>(x)", "one result"),
    ],
)
def test_a_node_that_makes_no_sense_is_refused_by_name(node, message):
    nodes = f"v = npulab.Variable<initial=float[2,3] {{0, 0, 0, 0, 0, 0}}>() y = npulab.{node}"
    with pytest.raises(npulab.InputError, match=rf"(?s)'y'.*{message}"):
        npulab.compile(of_x_and_z(nodes, wide=floats(2, 4), row=floats(3), pair=[0, 0], one=[0]))


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        ({"blocking": ["Sub"]}, r"kernels\.blocking.*'Sub'"),
        ({"deterministic": ["view"]}, r"kernels\.deterministic.*'view'"),
        ({"blocking": "y"}, r"kernels\.blocking"),
        ({"blocked": ["y"]}, r"kernels\.blocking"),
    ],
)
def test_a_kernel_flag_that_names_no_kernel_is_refused(kernels, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.compile(of_x_and_z("view = Identity(x) y = Add(view, z)"), directives={"kernels": kernels})
