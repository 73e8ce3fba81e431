from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npulab
from npulab import InputError, parse_graph
from npulab.compiler.graph import Weight
from npulab.compiler.graph.weights import Stored
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.precision import PrecisionCast
from npulab.compiler.ops.storage import Constant, Source
from npulab.compiler.ops.views import View
from npulab.compiler.options import Precision
from npulab.compiler.passes.precision import set_precision
from npulab.compiler.passes.precision.keeping import dtype_policy
from npulab.simulator.program.tensors import TensorType, dtype_name
from tests.support.graphs import evaluate
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

MODES = ["fp16", "bf16", "mixed"]
LOWEST = np.finfo(np.float32).min
START = "x = Input(type=f32[4,8]); w = Constant(weight=f32[8,8](0.1))\n"
CLASSIFIER = "product = MatMul(x, w); active = Relu(product); y = Softmax(active); return y"


def narrowed(text, mode="fp16", keep=()):
    graph = parse_graph(START + text)
    return set_precision(graph, dtype_policy(graph, Precision(mode), keep))


def kernels(graph):
    """Each kernel with the dtype that it writes. An inserted cast is an arrow."""
    return " ".join(
        f"{'>' if isinstance(node.op, PrecisionCast) else node.name + ':'}{dtype_name(node.output.dtype)}"
        for node in graph.nodes
        if not isinstance(node.op, Source | View)
    )


@pytest.mark.parametrize(
    ("mode", "keep", "expected"),
    [
        ("keep", [], "product:f32 active:f32 y:f32"),
        ("fp16", [], ">f16 product:f16 active:f16 y:f16 >f32"),
        ("bf16", [], ">bf16 product:bf16 active:bf16 y:bf16 >f32"),
        ("mixed", [], ">f16 product:f16 active:f16 >f32 y:f32"),
        ("fp16", ["active"], ">f16 product:f16 >f32 active:f32 >f16 y:f16 >f32"),
        ("mixed", ["prod*"], "product:f32 active:f32 y:f32"),
        ("bf16", ["*"], "product:f32 active:f32 y:f32"),
    ],
)
def test_each_mode_narrows_its_own_ops_and_leaves_the_kept_ones(mode, keep, expected):
    assert kernels(narrowed(CLASSIFIER, mode, keep)) == expected


PLACEMENTS = {
    "readers share a cast": ("a = Relu(x); b = Tanh(x); y = Add(a, b); return y", ">f16 a:f16 b:f16 y:f16 >f32"),
    "views share it too": (
        "v = Reshape(x, shape=(1,4,8)); a = Relu(v); y = Add(a, x); return y",
        ">f16 a:f16 y:f16 >f32",
    ),
    "one cast before a split": (
        "a, b = Split(x, num_outputs=2); y = Mul(a, b); return y",
        ">f16 a:f16 y:f16 >f32",
    ),
    "one cast before a split into outputs": (
        "r = Relu(x); a, b = Split(r, num_outputs=2); return a, b",
        ">f16 r:f16 >f32 a:f32",
    ),
    "one cast after a join": (
        "z = Input(type=f32[4,8]); c = Concat(x, z, axis=0); y = Relu(c); return y",
        "c:f32 >f16 y:f16 >f32",
    ),
    "only the slice is cast": ("s = Slice(x, starts=(0,), ends=(1,)); y = Relu(s); return y", "s:f32 >f16 y:f16 >f32"),
    "a move alone is not rounded": ("y = Transpose(x); return y", "y:f32"),
    "a constant table is stored narrow": (
        "i = Input(type=i64[3]); rows = Gather(w, i); y = Relu(rows); return y",
        "rows:f16 y:f16 >f32",
    ),
    "integers": ("i = Input(type=i32[3]); y = Add(i, i); return y", "y:i32"),
    "doubles": ("d = Input(type=f64[3]); y = Exp(d); return y", "y:f64"),
    "a comparison of wide values": ("y = Less(x, x); return y", "y:bool"),
    "a comparison with a narrow value": ("r = Relu(x); y = Equal(r, x); return y", ">f16 r:f16 y:bool"),
    "the user's casts": (
        "r = Relu(x); half = Cast(r, to=bf16); back = Cast(half, to=f32); y = Neg(back); return y",
        ">f16 r:f16 half:bf16 back:f32 >f16 y:f16 >f32",
    ),
    "a collective": (
        "r = Relu(x); total = AllReduce(r, groups=((0, 1),)); y = Neg(total); return y",
        ">f16 r:f16 >f32 total:f32 >f16 y:f16 >f32",
    ),
}


@pytest.mark.parametrize(("text", "expected"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_casts_are_few_and_touch_only_float32(text, expected):
    assert kernels(narrowed(text)) == expected


def test_in_mixed_a_residual_sum_stays_wide():
    graph = narrowed("product = MatMul(x, w); y = Add(product, x); return y", "mixed")
    assert kernels(graph) == ">f16 product:f16 >f32 y:f32"


def test_a_move_between_kept_nodes_rounds_nothing():
    graph = narrowed("a = Exp(x); t = Transpose(a); y = Log(t); return y", keep=["a", "y"])
    assert kernels(graph) == "a:f32 t:f32 y:f32"


def test_control_edges_outlast_narrowing():
    graph = narrowed("a = Relu(x); v = Flatten(x, after=[a]); b = Tanh(v); y = Neg(x, after=[b]); return y")
    named = {node.name: node for node in graph.nodes}
    assert named["y"].after == (named["b"],)
    assert named["b"].inputs[0].node.after == (named["a"],)


def test_each_conversion_is_a_cast_in_the_trace_and_names_the_node_that_wants_it():
    model = npulab.compile(parse_graph(START + CLASSIFIER), precision="mixed", disable_passes="all")
    assert [(each.op, each.why) for each in model.conversions] == [
        ("Cast", "MatMul 'product' runs in float16"),
        ("Cast", "Softmax 'y' runs in float32"),
    ]
    assert npulab.run(model).tasks["op"].to_pylist().count("Cast") == 2


@pytest.mark.parametrize("mode", ["keep", "fp16"])
def test_a_keep_pattern_that_matches_nothing_is_refused_with_a_similar_name(mode):
    with pytest.raises(InputError, match=r"'prodcut' matches no node.*'product'"):
        npulab.compile(parse_graph(START + CLASSIFIER), precision=mode, keep_dtype="active;prodcut")


def test_a_name_with_brackets_is_no_pattern():
    model = onnx_model("m (float[2] x) => (float[2] y) { a = Relu(x)\n y = Exp(a) }")
    model.graph.node[0].name, model.graph.node[1].name = "n0", "n[0]"
    y = npulab.run(model, {"x": np.float32([20.001, 0])}, precision="fp16", keep_dtype="n[0]").outputs["y"]
    np.testing.assert_allclose(y, np.exp([20, 0]), rtol=1e-6)


def test_narrowing_halves_the_weights_and_a_timing_only_run_reads_none():
    graph = parse_graph("x = Input(type=f32[64,256])\nreturn x")
    weight = Weight(TensorType(np.dtype(np.float32), (256, 256)), Stored(lambda: pytest.fail("a weight was read")))
    graph = replace(graph, outputs={"y": MatMul()(*graph.inputs, Constant(weight)())})
    memory = npulab.run(graph, precision="fp16", timing_only=True).summary["memory"]
    assert memory["weights"] == pytest.approx(256 * 256 * 2, rel=0.02)


@pytest.mark.parametrize(("mode", "dtype"), [("fp16", np.float16), ("mixed", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_matrix_product_rounds_its_operands_adds_in_float32_and_rounds_once(mode, dtype):
    graph = parse_graph("a = Input(type=f32[4,512])\nb = Input(type=f32[512,4])\ny = MatMul(a, b)\nreturn y")
    rng = np.random.default_rng(0)
    a, b = rng.random((4, 512), np.float32), rng.random((512, 4), np.float32)
    y = npulab.run(graph, {"a": a, "b": b}, precision=mode).outputs["y"]
    exact = a.astype(dtype).astype(np.float64) @ b.astype(dtype).astype(np.float64)
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, exact.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(("mode", "total"), [("keep", 71680), ("fp16", np.inf), ("bf16", 71680), ("mixed", 71680)])
def test_a_sum_of_1024_values_of_70_overflows_only_in_fp16(mode, total):
    graph = parse_graph("x = Input(type=f32[1024])\ny = ReduceSum(x)\nreturn y")
    assert npulab.run(graph, {"x": np.full(1024, 70, np.float32)}, precision=mode).outputs["y"] == total


def test_an_input_beyond_float16_becomes_infinite():
    graph = parse_graph("x = Input(type=f32[3])\ny = Neg(x)\nreturn y")
    y = npulab.run(graph, {"x": np.float32([65519, 65520, 1e-9])}, precision="fp16").outputs["y"]
    assert y.tolist() == [-65504, -np.inf, 0]


def test_a_constant_beyond_float16_keeps_its_values():
    graph = narrowed("c = Constant(weight=f32[3]([-1e30, 1e5, -inf])); z = Input(type=f32[3]); y = Add(z, c); return y")
    y = evaluate(graph, {"x": floats(4, 8), "z": np.zeros(3, np.float32)})["y"]
    assert y.tolist() == np.float32([-1e30, 1e5, -np.inf]).tolist()


MASKS = {
    "multiplied": "f = Cast<to = 1>(allowed)\n off = Sub(one, f)\n mask = Mul(off, lowest)",
    "selected": "mask = Where(allowed, zero, lowest)",
    "given": "mask = Identity(additive)",
}


@pytest.mark.parametrize("disabled", ["", "all"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_of_float32s_lowest_value_gives_no_nan_even_in_a_row_that_is_all_masked(mask, mode, disabled):
    model = onnx_model(
        f"""m (float[2,4,8] q, float[2,8,4] k, float[2,4,8] v, bool[4,4] allowed, float[4,4] additive)
        => (float[2,4,8] y) {{ {mask}\n s = MatMul(q, k)\n t = Add(s, mask)\n p = Softmax(t)\n y = MatMul(p, v) }}""",
        **{name: np.float32(value) for name, value in {"one": 1, "zero": 0, "lowest": LOWEST}.items()},
    )
    allowed = np.tri(4, k=-1, dtype=bool)
    inputs = {"q": floats(2, 4, 8) / 3, "k": floats(2, 8, 4), "v": floats(2, 4, 8, seed=1), "allowed": allowed}
    inputs["additive"] = np.where(allowed, np.float32(0), LOWEST)
    y = npulab.run(model, inputs, precision=mode, disable_passes=disabled).outputs["y"]
    assert np.isfinite(y).all()
    assert_close({"y": y[:, 1:]}, {"y": runtime_outputs(model, inputs)["y"][:, 1:]}, tolerance=0.02)


QUANTISED = {
    "integer": """q, scale, zero = DynamicQuantizeLinear(x)\n sums = MatMulInteger(q, w, zero)\n f = Cast<to = 1>(sums)
        both = Mul(scale, step)\n y = Mul(f, both)""",
    "qdq": "q = QuantizeLinear(x, step)\n y = DequantizeLinear(q, step)",
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nodes", QUANTISED.values(), ids=QUANTISED)
def test_quantisation_scales_and_integer_products_are_never_narrowed(nodes, mode):
    # With int8 weights, ONNX Runtime's sums saturate on processors that lack VNNI.
    weights = {"w": np.full((64, 64), 127, np.uint8), "step": np.float32(1.2345e-7)}
    model = onnx_model(f"m (float[4,64] x) => (float[4,64] y) {{ {nodes} }}", **weights)
    inputs = {"x": np.abs(floats(4, 64)) * np.float32(1e-5)}
    assert_close(npulab.run(model, inputs, precision=mode).outputs, runtime_outputs(model, inputs))


def test_a_fallback_op_still_reads_float32():
    model = onnx_model("m (float[3,3] x) => (float y) { y = Det(x) }")
    inputs = {"x": floats(3, 3)}
    assert_close(npulab.run(model, inputs, precision="fp16").outputs, runtime_outputs(model, inputs))


def test_batch_norm_keeps_a_variance_that_float16_cannot_hold():
    statistics = {"scale": [1], "bias": [0], "mean": [0], "variance": [1e8]}
    model = onnx_model(
        "m (float[2,1,3] x) => (float[2,1,3] y) { y = BatchNormalization(x, scale, bias, mean, variance) }",
        **{name: np.float32(values) for name, values in statistics.items()},
    )
    inputs = {"x": floats(2, 1, 3) * 1e4}
    assert_close(npulab.run(model, inputs, precision="fp16").outputs, runtime_outputs(model, inputs), tolerance=2e-3)


def test_a_narrow_model_gives_the_same_from_its_file(tmp_path):
    model = npulab.compile(parse_graph(START + CLASSIFIER), precision="bf16", keep_dtype="y")
    model.save(tmp_path / "m.npum")
    assert_close(npulab.run(tmp_path / "m.npum").outputs, npulab.run(model).outputs, tolerance=0)


STEPS = [
    "{0} = Tanh({1})",
    "{0} = Add({1}, {2})",
    "{0} = MatMul({1}, w)",
    "{0} = Softmax({1})",
    "{0} = Identity({1})",
    "{0}t = Transpose({1}); {0} = Reshape({0}t, shape=(4, 8))",
    "{0}a, {0}b = Split({1}, num_outputs=2); {0} = Concat({0}b, {0}a, axis=0)",
    "{0}c = Less({1}, {2}); {0} = Where({0}c, {2}, {1})",
]


@settings(max_examples=40)
@given(st.data(), st.sampled_from(["fp16", "mixed"]))
def test_any_graph_keeps_its_signature_and_values_and_casts_no_tensor_twice(data, mode):
    names, lines = ["x"], []
    for number in range(data.draw(st.integers(1, 10))):
        operands = data.draw(st.tuples(st.sampled_from(names), st.sampled_from(names)))
        lines.append(data.draw(st.sampled_from(STEPS)).format(f"n{number}", *operands))
        names.append(f"n{number}")
    text = "\n".join([*lines, f"return {', '.join(names[-3:])}"])
    graph = narrowed(text, mode, data.draw(st.lists(st.sampled_from(names[-3:]), max_size=2)))
    cast = [node.inputs[0] for node in graph.nodes if isinstance(node.op, PrecisionCast)]
    assert len(set(cast)) == len(cast)
    assert not any(isinstance(value.op, PrecisionCast | View) for value in cast)
    inputs = {"x": floats(4, 8)}
    assert_close(evaluate(graph, inputs), evaluate(parse_graph(START + text), inputs), tolerance=0.01)
