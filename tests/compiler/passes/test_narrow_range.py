"""No value leaves a 16-bit type's range in silence: the result is right, or the run says where it was lost."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import npulab
from npulab.profiling.render.text.models import describe_model
from npulab.profiling.render.text.runs import describe_run
from tests.support.onnx_models import floats, onnx_model, runtime_outputs

pytestmark = pytest.mark.usefixtures("blank_timelines")

X = {"x": np.float32([[1000, 0], [3, -2]])}
LOWEST = np.finfo(np.float32).min
WAYS = {"static": {}, "unfused": {"disable_passes": "all"}, "dynamic": {"static_ops": -1}}


def model_of(nodes, result="float[a,b]", **constants):
    weights = {name: np.float32(values) for name, values in constants.items()}
    return onnx_model(f"g (float[2,2] x) => ({result} y) {{ {nodes} }}", **weights)


CONSTANTS = {
    "a divisor": model_of("y = Div(x, c)", c=1e6),
    "there and back": model_of("p = Mul(x, c)  r = Relu(p)  t = Transpose(r)  y = Div(t, c)", c=1e6),
    "an epsilon": model_of("p = Abs(x)  s = Add(p, c)  r = Sqrt(s)  y = Div(x, r)", c=1e-12),
    "one tiny factor": model_of("y = Mul(x, c)", c=[1e-9, 1]),
    "a tiny weight": model_of("y = MatMul(x, c)", c=[[1e-9, 0], [0, 2e-9]]),
    "an epilogue": model_of("p = MatMul(x, w)  y = Mul(p, c)", w=np.eye(2), c=1e6),
    "a bound": model_of("p = Abs(x)  b = Clip(p, c)  y = Div(x, b)", c=1e-9),
    "padding": model_of("r = Relu(x)  s = Constant<value_ints=[0,0,0,1]>()  p = Pad(r, s, c)  y = Neg(p)", c=1e6),
    "a masked maximum": model_of("b = Less(x, z)  m = Where(b, x, c)  y = ReduceMax(m)", z=0, c=LOWEST),
    "an offset ahead of a softmax": model_of("s = Add(x, c)  y = Softmax(s)", c=-1e5),
    "a threshold": model_of("p = Relu(x)  b = Greater(p, c)  y = Cast<to=1>(b)", c=-1e-9),
}


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("model", CONSTANTS.values(), ids=CONSTANTS)
def test_a_small_constant_beyond_float16_gives_the_right_result(model, options):
    run = npulab.run(model, X, precision="fp16", **options)
    np.testing.assert_allclose(run.outputs["y"], runtime_outputs(model, X)["y"], rtol=2e-3)
    assert "overflows" not in run.summary


def test_a_trained_weight_beyond_float16_gives_the_right_loss():
    model, target = CONSTANTS["a tiny weight"], np.zeros((2, 2), np.float32)
    loss = npulab.train(model, X | {"target": target}, precision="mixed").summary["loss"][0]
    assert loss == pytest.approx(np.mean(runtime_outputs(model, X)["y"] ** 2), rel=1e-3, abs=0)


def test_a_few_weights_that_round_to_zero_leave_a_layer_narrow():
    run = npulab.run(model_of("y = MatMul(x, w)", w=[[1, 1e-20], [2, 3]]), X, precision="fp16")
    assert ["f16[2,2]"] in run.tasks["output_types"].to_pylist()
    assert "overflows" not in run.summary


@pytest.mark.parametrize("options", [{}, {"static_ops": -1}], ids=["static", "dynamic"])
@pytest.mark.parametrize(("size", "word"), [(1e6, "overflows"), (-1e6, "overflows"), (1e-9, "underflows")])
def test_a_large_constant_is_named_by_the_run_and_from_the_file(size, word, options, tmp_path):
    model = model_of("p = MatMul(x, big)  y = Tanh(p)", big=np.full((2, 1024), size))
    npulab.compile(model, precision="fp16", **options).save(tmp_path / "m.npum")
    for run in (npulab.run(model, X, precision="fp16", **options), npulab.run(tmp_path / "m.npum", X)):
        assert f"the constant 'big' {word} float16" in describe_run(run)


def test_compiling_to_a_file_names_a_large_constant(tmp_path):
    compiled = npulab.compile(model_of("y = MatMul(x, big)", big=np.full((2, 1024), 1e6)), precision="fp16")
    compiled.save(tmp_path / "m.npum")
    assert "the constant 'big' overflows float16" in describe_model(compiled)


HIDING = {
    "ArgMax": ("y = ArgMax(s)", "int64[a,b]"),
    "a comparison": ("t = Transpose(s)  y = Less(t, s)", "bool[a,b]"),
    "Clip": ("t = Concat<axis=0>(s, s)  y = Clip(t, , six)", "float[a,b]"),
    "Sigmoid": ("t = Concat<axis=0>(s, s)  y = Sigmoid(t)", "float[a,b]"),
    "a cast": ("y = Cast<to=9>(s)", "bool[a,b]"),
    "NMS": (
        "f = Constant<value_ints=[1,1,4]>()  r = Reshape(s, f)  k = Constant<value_ints=[2]>()"
        "  y = NonMaxSuppression(boxes, r, k)",
        "int64[a,b]",
    ),
}


def hiding(name):
    boxes = [[[4 * at, 0, 4 * at + 1, 1] for at in range(4)]]
    return model_of(f"[square] s = MatMul(x, x)  {HIDING[name][0]}", HIDING[name][1], six=6, boxes=boxes)


@pytest.mark.parametrize("name", HIDING)
def test_an_overflow_that_a_later_op_hides_is_reported_by_run_and_by_accuracy(name, cli):
    onnx.save(hiding(name), "m.onnx")
    np.savez("x.npz", **X)
    said = cli("run", "m.onnx", "--inputs", "x.npz", "--precision", "mixed", "--out", "run").out
    summary = npulab.Run.load("run").summary
    assert "not_finite" not in summary
    assert (summary["overflows"][0]["count"], summary["overflows"][0]["magnitude"]) == (1, 1e6)
    for text in (said, cli("accuracy", "m.onnx", "--inputs", "x.npz").out):
        assert "overflows" in text
        assert "'square'" in text


def test_accuracy_mends_a_model_whose_shapes_the_data_decides():
    inputs = {"x": np.float32([[300, 0], [0, 400]])}
    found = npulab.accuracy(hiding("NMS"), inputs)
    assert (found.holds, found.keep_dtype) == (False, ("square",))
    mended = npulab.run(hiding("NMS"), inputs, precision="fp16", keep_dtype=found.keep_dtype)
    assert mended.outputs["y"].tolist() == runtime_outputs(hiding("NMS"), inputs)["y"].tolist()


def test_an_overflow_is_reported_from_any_rank_and_from_a_body():
    model = onnx_model(
        """g (float[2] x, bool b) => (int64[1] y) { s = If(b) <then_branch = t () => (float[2] p) { p = Mul(x, x) },
        else_branch = e () => (float[2] q) { q = Neg(x) }>  y = ArgMax(s) }"""
    )
    ranks = [{"x": np.float32([1, 300]), "b": np.bool_(taken)} for taken in (False, True)]
    assert "overflows" not in npulab.run(model, ranks[0], precision="fp16").summary
    assert npulab.run(model, ranks, precision="fp16").summary["overflows"][0]["nodes"] == ["p"]


@pytest.mark.parametrize(
    ("values", "word"), [([7e4, 8e4], "overflows"), ([-7e4, -8e4], "overflows"), (1e-9, "underflows")]
)
def test_logits_beyond_float16_are_not_taken_for_a_mask(values, word):
    model = model_of("s = Add(x, x)  p = Softmax(s)  y = ArgMax(p)", "int64[a,b]")
    run = npulab.run(model, {"x": np.full((2, 2), values, np.float32)}, precision="fp16")
    assert f"'x' {word} float16" in describe_run(run)


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("low", [LOWEST, -1e6, -np.inf])
def test_a_mask_is_no_overflow_and_leaves_attention_narrow(low, options):
    model = onnx_model(
        """g (float[2,40,8] q, float[2,8,40] k, float[2,40,8] v) => (float[2,40,8] y) {
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  y = MatMul(p, v) }""",
        mask=np.where(np.tri(40), 0, low).astype(np.float32),
    )
    inputs = {"q": floats(2, 40, 8) * 9, "k": floats(2, 8, 40), "v": floats(2, 40, 8, seed=1)}
    run = npulab.run(model, inputs, precision="fp16", **options)
    assert run.summary.keys().isdisjoint({"overflows", "not_finite"})
    assert ["f32[2,40,40]"] not in run.tasks["output_types"].to_pylist()


@pytest.mark.parametrize(
    ("dtype", "through", "kernels"),
    [("float16", 1, 1), ("bfloat16", 11, 1), ("float", 11, 1), ("int16", 1, 1), ("float", 10, 4), ("int64", 11, 4)],
)
def test_only_a_round_trip_that_changes_no_bit_takes_no_kernel(dtype, through, kernels):
    own = getattr(onnx.TensorProto, dtype.upper())
    nodes = f"a = Abs(x)  wide = Cast<to={through}>(a)  b = Cast<to={own}>(wide)  y = Neg(b)"
    model = onnx_model(f"g ({dtype}[4] x) => ({dtype}[4] y) {{ {nodes} }}")
    assert npulab.compile(model, keep_dtype="wide").nodes == kernels


def test_a_modes_casts_do_not_undo_the_models_own():
    model = onnx_model("g (bfloat16[4] x) => (bfloat16[4] y) { a = Cast<to=1>(x)  b = Exp(a)  y = Cast<to=16>(b) }")
    inputs = {"x": floats(4).astype(ml_dtypes.bfloat16)}
    run = npulab.run(model, inputs, precision="bf16")
    assert run.summary["counts"]["nodes"] == 1
    np.testing.assert_array_equal(run.outputs["y"], np.exp(inputs["x"].astype(np.float32)).astype(ml_dtypes.bfloat16))
    assert npulab.accuracy(model, inputs, precision="bf16").holds
