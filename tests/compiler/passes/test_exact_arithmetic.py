"""A precision mode rounds a network's values, and never a shape, an index, a count or a position."""

import re

import numpy as np
import pytest
from onnx.helper import tensor_dtype_to_np_dtype

import npulab
from tests.support.onnx_models import floats, onnx_model, runtime_outputs

MODES = ["fp16", "bf16", "mixed", "cube"]
CONSTANTS = {
    "rate": np.float32(3001.5),
    "one": np.float32(1),
    "zero": np.float32(0),
    "ones": np.float32([1, 1]),
    "strides": np.float32([[4099], [1]]),
    "table": np.arange(20_000, dtype=np.float32),
    "frequencies": np.float32([[1, 0.37]]),
    "w": floats(8, 8),
    "v": floats(8, 8, seed=1),
    "yes": np.bool_(True),
    "two": np.int64(2),
}
COUNTING = "l (int64 i, bool c, float n) => (bool more, float m) { m = Add(n, one)  more = Less(m, limit) }"
CASES = {
    "a length": ("float[2] x) => (int64[2] y) { p = Mul(x, rate)  c = Ceil(p)  y = Cast<to=7>(c) }", {"x": [3, 41]}),
    "a whole number as a float": ("float[2] x) => (float[2] y) { p = Mul(x, rate)  y = Floor(p) }", {"x": [3, 41]}),
    "a sum of a mask": ("float[4099] x) => (int32[1] y) { s = ReduceSum(x)  y = Cast<to=6>(s) }", {"x": [1] * 4099}),
    "a length as a mask": ("float[1] x) => (bool[20000] y) { p = Mul(x, rate)  y = Less(table, p) }", {"x": [3.3]}),
    "a length as a mask of counted positions": (
        "float[1] x, int64[3] at) => (bool[3] y) { p = Mul(x, rate)  f = Cast<to=1>(at)  y = Less(f, p) }",
        {"x": [3.3], "at": [9903, 9904, 9905]},
    ),
    "a tally": (
        "float[4099] x) => (float[1] y) { g = Greater(x, zero)  f = Cast<to=1>(g)  y = ReduceSum(f) }",
        {"x": [1] * 4099},
    ),
    "an index by strides": (
        "float[1,2] x) => (float[1,1] y) { p = MatMul(x, strides)  i = Cast<to=7>(p)  y = Gather(table, i) }",
        {"x": [[3, 2]]},
    ),
    "the values of a TopK": (
        """float[3] x) => (int64[2] y) { p = Mul(x, rate)  k = Constant<value_ints=[2]>()
        t, i = TopK(p, k)  y = Cast<to=7>(t) }""",
        {"x": [3, 7, 5]},
    ),
    "a count that stays a float": (
        "int64[2] x) => (float[2] y) { f = Cast<to=1>(x)  y = Div(f, rate) }",
        {"x": [160_000, 4099]},
    ),
    "rotary angles": (
        "int64[2,1] x) => (float[2,2] y) { f = Cast<to=1>(x)  a = MatMul(f, frequencies)  y = Sin(a) }",
        {"x": [[4099], [30_001]]},
    ),
    "scales": (
        """float[1] x, float[1,1,3000] z) => (float[1,1,n] y) {
        r = Div(x, rate)  s = Concat<axis=0>(ones, r)  y = Resize(z, , s) }""",
        {"x": [4002.001], "z": np.ones((1, 1, 3000))},
    ),
    "a range": ("float x) => (float[n] y) { e = Mul(x, rate)  y = Range(zero, e, one) }", {"x": 1.5}),
    "how many pass a threshold": (
        "float[2] x) => (int64[1,n] y) { p = Add(x, one)  b = Greater(p, rate)  y = NonZero(b) }",
        {"x": [3000.4, 3000.6]},
    ),
    "trips": (
        f"float x, float limit) => (float y) {{ s = Mul(x, rate)  y = Loop(, yes, s) <body = {COUNTING}> }}",
        {"x": 1, "limit": 3006},
    ),
    "a branch that gives a count": (
        """float x) => (int64 y) { p = Add(x, one)  b = Greater(p, rate)
        q = If(b) <then_branch = t () => (float a) { a = Identity(one) },
                   else_branch = e () => (float d) { d = Identity(zero) }>  y = Cast<to=7>(q) }""",
        {"x": 3000.6},
    ),
    "into and out of a body": (
        """float x, bool b) => (int64 y) { p = Mul(x, rate)
        q = If(b) <then_branch = t () => (float a) { a = Add(p, one) }, else_branch = e () => (float d) { d = Neg(p) }>
        y = Cast<to=7>(q) }""",
        {"x": 3, "b": True},
    ),
    "carried by a loop": (
        """float x) => (int64 y) { q = Loop(two, yes, x) <body = l (int64 i, bool c, float n) => (bool more, float m) {
        m = Add(n, rate)  more = Identity(c) }>  y = Cast<to=7>(q) }""",
        {"x": 4},
    ),
    "places to sample": (
        "float[1,1,1,2] x, float[1,1,1,4001] z) => (float[1,1,1,1] y) { g = Neg(x)  y = GridSample(z, g) }",
        {"x": [[[[0.9003, 0]]]], "z": np.arange(4001).reshape(1, 1, 1, -1) % 2},
    ),
}


def model_of(text):
    return onnx_model(
        f"g ({text}", **{name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", text)}
    )


@pytest.mark.parametrize("options", [{}, {"static_ops": -1}], ids=["static", "dynamic"])
@pytest.mark.parametrize(("text", "given"), CASES.values(), ids=CASES)
def test_every_mode_gives_what_float32_gives(text, given, options):
    model = model_of(text)
    dtypes = {each.name: tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in model.graph.input}
    inputs = {name: np.array(values, dtypes[name]) for name, values in given.items()}
    expected = runtime_outputs(model, inputs)["y"]
    for mode in MODES:
        run = npulab.run(model, inputs, precision=mode, **options)
        np.testing.assert_allclose(run.outputs["y"], expected, rtol=1e-6, atol=1e-4, strict=True, err_msg=mode)
        assert "overflows" not in run.summary


def test_a_part_that_is_built_ahead_knows_what_a_later_part_needs_and_so_does_the_file(tmp_path):
    model = model_of(
        "float x) => (float[n] y) { a = Mul(x, rate)  b = Add(a, one)  e = Floor(b)  y = Range(zero, e, one) }"
    )
    compiled = npulab.compile(model, precision="fp16", static_ops=1)
    compiled.save(tmp_path / "m.npum")
    assert compiled.submodels
    assert npulab.run(tmp_path / "m.npum", {"x": np.float32(1.5)}).outputs["y"].shape == (4503,)


def test_each_gear_keeps_its_lengths():
    model = model_of("float[n] x) => (int64[n] y) { p = Mul(x, rate)  y = Cast<to=7>(p) }")
    compiled = npulab.compile(model, precision="bf16", input_shapes="x:-1", dynamic_batch_size=[1, 2])
    assert npulab.run(compiled, {"x": np.float32([2, 100])}).outputs["y"].tolist() == [6003, 300_150]


def test_a_training_step_updates_the_row_that_float32_picks():
    model = model_of("float[1] x) => (float[1] y) { p = Mul(x, rate)  i = Cast<to=7>(p)  y = Gather(table, i) }")
    run = npulab.train(model, {"x": np.float32([2]), "target": np.float32([6000])}, precision="bf16", lr=0.1)
    assert np.flatnonzero(run.weights["table"] != CONSTANTS["table"]).tolist() == [6003]


@pytest.mark.parametrize("options", [{}, {"static_ops": -1}], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "end",
    [
        "y = ArgMax<axis=1>(b)",
        "i = ArgMax<axis=1>(b)  f = Cast<to=1>(i)  p = Mul(f, rate)  y = Cast<to=7>(p)",
        "k = Constant<value_ints=[1]>()  t, y = TopK(b, k)",
        "s = ReduceSum(b)  y = Cast<to=7>(s)",
        "s = Sin(b)  y = ArgMax<axis=1>(s)",
    ],
)
def test_a_network_that_ends_in_an_index_still_runs_narrow(end, options):
    model = model_of(f"float[4,8] x) => (int64[m,1] y) {{ a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, v)  {end} }}")
    tasks = npulab.run(model, precision="fp16", **options).tasks.to_pylist()
    products = [task["output_types"] for task in tasks if task["kind"] == "kernel" and "MatMul" in task["op"]]
    assert products == [["f16[4,8]"]] * 2
