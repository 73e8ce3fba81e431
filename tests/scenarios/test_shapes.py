"""Shapes that only a run reveals, and values that stay with the host."""

import numpy as np
import onnx
import pytest

import npulab
from tests.support.builds import copies_in_step, host_waits, ran
from tests.support.onnx_models import floats, onnx_model, runtime_outputs

OPEN = {"input_shapes": "x:-1,4", "inputs": [{"x": floats(rows, 4)} for rows in (2, 6)]}


def of_x(body, outputs="float[?,?] y", **weights):
    return onnx_model(f"g (float[n,4] x) => ({outputs}) {{ {body} }}", **weights)


def test_strings_stay_on_the_host():
    source = onnx_model(
        """g (string[n] words, float[n] x) => (string[n] loud, float[n] y) {
            mark = Constant<value_string="!">()
            loud = StringConcat(words, mark)
            is_it = RegexFullMatch<pattern="b.*">(loud)
            minus = Neg(x)
            y = Where(is_it, minus, x)
        }"""
    )
    inputs = {"words": np.array(["a", "bé"], object), "x": np.float32([1, 2])}
    run = npulab.run(source, inputs)
    assert {name: list(values) for name, values in run.outputs.items()} == {"loud": ["a!", "bé!"], "y": [1, -2]}
    assert (ran(run, "kernel"), run.summary["violations"]) == (["y"], [])
    assert run.summary["fallback"] == {"StringConcat": 1, "RegexFullMatch": 1}


def test_a_list_keeps_its_tensors_valid_and_where_they_are(proven):
    source = of_x(
        """empty = SequenceEmpty()  a = Relu(x)  b = Neg(x)
        one = SequenceInsert(empty, a)  two = SequenceInsert(one, b)  popped = SequenceErase(two)
        c = Exp(x)  d = Abs(c)
        last = SequenceAt(two, minus_one)  left = SequenceAt(popped, minus_one)
        y = Concat<axis=0>(last, left, d)""",
        minus_one=-1,
    )
    run = proven(source, **OPEN).runs[0]
    assert (host_waits(run), copies_in_step(run)) == ([], [])


def test_a_host_shape_and_a_device_tensor_keep_their_places(proven):
    source = of_x("s = Shape(x)  r = Relu(x)  shape = Identity(s)  y = Identity(r)", "int64[2] shape, float[?,4] y")
    run = proven(source, **OPEN).runs[0]
    assert ran(run, op="HostCopy") == ["upload x", "download y"]


def test_questions_about_a_shape_need_no_kernel(proven):
    source = of_x(
        "shape = Shape(x)  size = Size(x)  rank = Size(shape)  rows = Gather(shape, zero)",
        "int64[2] shape, int64 size, int64 rank, int64 rows",
        zero=0,
    )
    assert ran(proven(source, **OPEN).runs[1], "kernel") == []


def test_a_shape_that_two_kernels_read_is_copied_once(proven):
    source = of_x(
        "s = Shape<end=1>(x)  n = Cast<to=1>(s)  a = Div(x, n)  found = NonZero(a)  y = Mul(a, n)",
        "float[?,4] y, int64[2,?] found",
    )
    assert copies_in_step(proven(source, **OPEN).runs[0]).count("upload n") == 1


STEERED = ["y = Reshape(r, k)", "y = Unsqueeze(r, k)", "y = Slice(r, k, ends)", "y = Tile(r, k)"]


@pytest.mark.parametrize("node", STEERED)
@pytest.mark.parametrize("is_external", [False, True])
def test_a_constant_steers_with_no_wait(node, is_external, streams, tmp_path):
    source = of_x(f"r = Relu(x)  {node}", "float y", k=[2, 1] if "Tile" in node else [1, -1], ends=[9, 9])
    source.graph.output[0].type.tensor_type.ClearField("shape")
    expected = runtime_outputs(source, inputs := OPEN["inputs"][1])
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=is_external, size_threshold=0)
    run = npulab.run(tmp_path / "m.onnx", inputs, input_shapes="x:-1,4", streams=streams)
    np.testing.assert_array_equal(run.outputs["y"], expected["y"])
    assert (host_waits(run), copies_in_step(run)) == ([], [])


def test_a_wrong_element_count_is_an_error():
    with pytest.raises(npulab.InputError, match=r"node 'y' \(Reshape\): cannot reshape \[2, 4\] to \[3, 3\]"):
        npulab.run(of_x("y = Reshape(x, k)", k=[3, 3]), {"x": floats(2, 4)}, input_shapes="x:-1,4")


@pytest.mark.parametrize("node", STEERED)
def test_a_computed_tensor_steers_after_one_wait_and_one_copy(proven, node):
    source = onnx_model(f"g (float[n,4] x, int64[2] j) => (float y) {{ r = Relu(x)  k = Neg(j)  {node} }}", ends=[9, 9])
    source.graph.output[0].type.tensor_type.ClearField("shape")
    steering = [[-2, -1], [-1, -3]] if "Tile" in node else [[-1, 1], [-2, 1]]
    inputs = [given | {"j": np.int64(j)} for given, j in zip(OPEN["inputs"], steering, strict=True)]
    for run in proven(source, input_shapes="x:-1,4", inputs=inputs).runs:
        assert (host_waits(run), copies_in_step(run)) == (["k"], ["download k"])


def test_shape_arithmetic_stays_on_the_host(proven):
    source = of_x(
        "r = Relu(x)  s = Shape(r)  n = Gather(s, first)  k = Concat<axis=0>(twos, n)  v = Reshape(r, k)  y = Neg(v)",
        "float[2,2,?] y",
        first=[0],
        twos=[2, 2],
    )
    run = proven(source, **OPEN).runs[0]
    assert (ran(run, "kernel"), host_waits(run), copies_in_step(run)) == (["r", "y"], [], [])
    assert ran(run, "host") == ["stage x", "r", "s", "n", "k", "y"]


@pytest.mark.parametrize(("type", "engine"), [(1, "vector"), (11, "cpu")])
def test_nonzero_gets_room_for_all_and_reports_what_it_found(type, engine, streams):
    source = of_x(f"w = Cast<to={type}>(x)  a = Add(w, w)  y = NonZero(a)", "int64[2,?] y")
    x = np.float32([[0, 3, 0, 0], [1, 0, 0, 2]])
    run = npulab.run(source, {"x": x}, streams=streams)
    assert run.outputs["y"].tolist() == [[0, 1, 1], [1, 0, 3]]
    (kernel,) = (task for task in run.tasks.to_pylist() if task["kind"] == "kernel" and task["op"] == "NonZero")
    assert (kernel["engine"], kernel["output_types"][0], host_waits(run)) == (engine, "i64[16]", ["y.count"])
    assert (run.summary["shapes"]["outputs"], run.summary["violations"]) == ({"y": "i64[2,3]"}, [])


def test_cpu_results_of_unknown_size_are_each_awaited_and_then_freed(proven):
    source = of_x("a = Round(x)  u = Unique(a)  b = Abs(u)  y = Unique(b)", "float[?] y")
    proof = proven(source, **OPEN)
    assert host_waits(proof.runs[1]) == ["u.count", "y.count"]
    assert ran(proof.runs[1], "kernel", engine="cpu") == ["u", "y"]
    once, often = (npulab.run(proof.model, OPEN["inputs"][1], steps=steps).summary["memory"] for steps in (2, 9))
    assert once == often


def test_empty_tensors_reduce_and_launch_nothing_else(proven):
    source = of_x("r = Relu(x)  y = ReduceSum(r, rows)", "float[1,4] y, float[?,4] r", rows=[0])
    empty, full = proven(source, input_shapes="x:0~6,4", inputs=[{"x": floats(rows, 4)} for rows in (0, 6)]).runs
    assert (ran(empty, op="Relu"), ran(full, "kernel", op="Relu")) == ([], ["r"])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (floats(1, 4), r"has shape \[1, 4\], but the model was compiled for f32\[2~6,4\]"),
        (floats(7, 4), r"has shape \[7, 4\]"),
        (floats(2, 4, 1), r"has shape \[2, 4, 1\]"),
        (np.ones((2, 4), int), "has dtype int64"),
    ],
)
def test_an_input_past_its_limits_is_refused(x, message):
    with pytest.raises(npulab.InputError, match=f"input 'x' {message}"):
        npulab.run(npulab.compile(of_x("y = Relu(x)"), input_shapes="x:2~6,4"), {"x": x})


@pytest.mark.parametrize(("rows", "columns"), [(1, 8), (4, 16)])
def test_each_gear_reports_its_own_shapes(proven, rows, columns):
    source = onnx_model(
        """g (float[?,3] a, float[2,?] held) => (int64[2] of_a, int64[2] of_held, float[2,?] y) {
            of_a = Shape(a)  of_held = Shape(held)
            total = ReduceSum<keepdims=0>(a)  more = Add(held, total)  y = npulab.Assign(held, more)
        }"""
    )

    def reference(a, held):
        return {"of_a": np.int64(a.shape), "of_held": np.int64(held.shape), "y": held + a.sum()}

    a, held = np.ones((rows, 3), np.float32), np.zeros((2, columns), np.float32)
    proof = proven(source, reference, dynamic_dims="1,8;4,16", inputs=[{"a": a}] * 2, buffers={"held": held})
    assert proof.runs[0].summary["shapes"]["outputs"]["y"] == f"f32[2,{columns}]"
    np.testing.assert_array_equal(proof.buffers["held"], held + 6 * rows)
