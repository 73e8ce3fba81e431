"""Norms, GELU, rotary embedding and attention, as exporters spell them, and what only looks like them."""

import math

import numpy as np
import pytest

import npulab
from tests.support.builds import data_tasks
from tests.support.fusing import (
    assert_agrees_with_onnx_runtime,
    assert_declines,
    assert_fuses,
    fused,
    model_of,
    op_types,
    outline,
)
from tests.support.onnx_models import assert_close, floats, runtime_outputs

NUMBERS = {"one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "minus_half": -0.5, "eps": 0.01}
LAYER_NORM = """
    mean = ReduceMean(x, axes); d = Sub(x, mean); square = Pow(d, two); variance = ReduceMean(square, axes)
    shifted = Add(variance, eps); root = Sqrt(shifted); unit = Div(d, root); scaled = Mul(unit, g); y = Add(scaled, b)
"""
MEAN_SQUARE = "square = Pow(x, two); mean = ReduceMean(square, axes); shifted = Add(mean, eps);"


def norm(lines, outputs="y", **changes):
    weights = NUMBERS | {"axes": [-1], "g": floats(6), "b": floats(6, seed=1)} | changes
    return model_of("float[2,6,6] x, float[2,6,6] z", lines, outputs, **weights)


@pytest.mark.parametrize(
    ("lines", "changes"),
    [
        (LAYER_NORM, {}),
        (LAYER_NORM, {"axes": [2]}),
        (LAYER_NORM, {"axes": [2, 1], "g": floats(6, 6), "b": floats(1, 6, 6)}),
        (LAYER_NORM.replace("Pow(d, two)", "Mul(d, d)"), {}),
        (LAYER_NORM.replace("unit, g", "g, unit").replace("scaled, b", "b, scaled"), {}),
    ],
    ids=["as torch writes it", "a positive axis", "two axes", "a product for the square", "operands swapped"],
)
def test_a_layer_norm_becomes_one_kernel(lines, changes):
    assert_fuses(norm(lines, **changes), ["y = LayerNormalization(x, g, b)"])


def test_a_layer_norm_ends_where_something_else_reads_it():
    expected = ["unit = LayerNormalization(x, unit/Constant:0)", "y = FusionOp_Mul_Add(unit, g, b)"]
    assert_fuses(norm(LAYER_NORM, "y, unit"), expected)


def test_a_residual_is_not_taken_for_a_layer_norms_bias():
    lines = LAYER_NORM.replace("scaled, b", "scaled, z")
    assert_fuses(norm(lines), ["scaled = LayerNormalization(x, g)", "y = Add(scaled, z)"])


@pytest.mark.parametrize(
    "source",
    [
        norm(LAYER_NORM, axes=[1]),
        norm(LAYER_NORM.replace("square, axes", "square, both"), both=[1, 2]),
        norm(LAYER_NORM.replace("ReduceMean(x", "ReduceMean(z")),
        norm(LAYER_NORM.replace("ReduceMean(x, axes)", "ReduceMean<keepdims=0>(x, first)"), first=[0]),
        norm(LAYER_NORM.replace("Sub(x, mean)", "Sub(mean, x)")),
        norm(LAYER_NORM.replace("Div(d,", "Div(x,")),
        norm(LAYER_NORM, two=4.0),
        norm(LAYER_NORM, eps=np.abs(floats(6))),
        norm(LAYER_NORM, eps=np.ones((1, 1, 1, 1), np.float32)),
        norm(LAYER_NORM, "y, variance"),
    ],
    ids=[
        "a middle axis",
        "two different axes",
        "another tensor's mean",
        "a dropped axis",
        "the opposite sign",
        "an uncentred numerator",
        "a fourth power",
        "an epsilon for each column",
        "an epsilon that adds an axis",
        "a variance that is an output",
    ],
)
def test_what_only_resembles_a_layer_norm_stays(source):
    assert_declines("layer-norm", source)


@pytest.mark.parametrize(
    "quotient",
    [
        "root = Sqrt(shifted); unit = Div(x, root)",
        "root = Sqrt(shifted); inverse = Div(one, root); unit = Mul(x, inverse)",
        "root = Sqrt(shifted); inverse = Reciprocal(root); unit = Mul(inverse, x)",
        "inverse = Pow(shifted, minus_half); unit = Mul(x, inverse)",
    ],
)
def test_an_rms_norm_becomes_one_kernel(quotient):
    assert_fuses(norm(f"{MEAN_SQUARE} {quotient}; y = Mul(g, unit)"), ["y = RMSNormalization(x, g)"])


@pytest.mark.parametrize(
    "rest", ["y = Div(z, root)", "y = Div(root, x)", "inverse = Div(two, root); y = Mul(x, inverse)"]
)
def test_what_only_resembles_an_rms_norm_stays(rest):
    assert_declines("rms-norm", norm(f"{MEAN_SQUARE} root = Sqrt(shifted); {rest}"))


BY_ERF = "a = Div(x, root2); gate = Erf(a);"
BY_TANH = "cube = Pow(x, three); c = Mul(cube, cubic); s = Add(x, c); a = Mul(s, slope); gate = Tanh(a);"
BY_FAST_TANH = "c = Mul(x, cubic); d = Mul(c, x); e = Add(one, d); s = Mul(x, slope); a = Mul(s, e); gate = Tanh(a);"
HALF_LAST = "open = Add(gate, one); p = Mul(x, open); y = Mul(p, half)"


def gelu(lines, outputs="y", **changes):
    weights = NUMBERS | {"root2": math.sqrt(2), "cubic": 0.044715, "slope": 0.7978845608} | changes
    return model_of("float[4,8] x, float[4,8] z", lines, outputs, **weights)


@pytest.mark.parametrize("gate", [BY_ERF, BY_TANH, BY_FAST_TANH], ids=["erf", "tanh", "fast tanh"])
@pytest.mark.parametrize(
    "product",
    [
        HALF_LAST,
        "open = Add(one, gate); h = Mul(half, x); y = Mul(h, open)",
        "open = Add(gate, one); h = Div(open, two); y = Mul(x, h)",
    ],
    ids=["halved last", "x halved", "gate halved"],
)
def test_a_gelu_becomes_one_kernel(gate, product):
    assert_fuses(gelu(gate + product), ["y = Gelu(x)"])


@pytest.mark.parametrize(
    "source",
    [
        gelu(BY_ERF + HALF_LAST, root2=1.414),
        gelu(BY_ERF + HALF_LAST, half=0.6),
        gelu(BY_ERF + HALF_LAST, one=2.0),
        gelu(BY_ERF + HALF_LAST.replace("Mul(x", "Mul(z")),
        gelu(BY_ERF + HALF_LAST, "y, gate"),
        gelu(BY_TANH + HALF_LAST, cubic=0.05),
        gelu(BY_TANH + HALF_LAST, three=2.0),
        gelu(BY_TANH.replace("Add(x", "Add(z") + HALF_LAST),
    ],
    ids=[
        "a rough root",
        "not half",
        "not one",
        "another's gate",
        "a shared gate",
        "another cubic",
        "a square",
        "mixed",
    ],
)
def test_what_only_resembles_a_gelu_stays(source):
    assert_declines("gelu", source)


ROTARY = """
    front = Slice(x, start, middle, last); back = Slice(x, middle, end, last); flip = Neg(back)
    halves = Concat<axis=-1>(flip, front); straight = Mul(x, cos); turned = Mul(halves, sin); y = Add(straight, turned)
"""


def rotary(outputs):
    cuts = {"start": [0], "middle": [4], "end": [8], "last": [-1]}
    return model_of("float[1,2,3,8] x", ROTARY, outputs, cos=floats(3, 8), sin=floats(3, 8, seed=1), **cuts)


def test_a_rotary_embedding_becomes_one_kernel_unless_a_half_is_wanted():
    assert_fuses(rotary("y"), ["y = RotaryMul(x, cos, sin)"])
    assert_declines("rotary", rotary("y, front"))


@pytest.mark.parametrize("changes", [{"middle": [2]}, {"last": [2], "middle": [1]}], ids=["uneven", "another axis"])
def test_what_only_resembles_a_rotary_embedding_stays(changes):
    lines = ROTARY.replace("axis=-1", f"axis={changes.get('last', [-1])[0]}")
    cuts = {"start": [0], "middle": [4], "end": [8], "last": [-1]} | changes
    assert_declines("rotary", model_of("float[1,2,2,8] x", lines, cos=floats(2, 8), sin=floats(8), **cuts))


@pytest.mark.parametrize(
    ("activation", "kernel"), [("share = Sigmoid(x); open = Mul(share, x)", "SwiGLU"), ("open = Gelu(x)", "GeGLU")]
)
def test_a_gated_unit_becomes_one_kernel(activation, kernel):
    assert_fuses(gelu(f"{activation}; y = Mul(z, open)"), [f"y = {kernel}(x, z)"])


@pytest.mark.parametrize(
    "rest",
    [
        "narrow = Cast<to=10>(unit); y = Mul(g, narrow)",
        "weight = Cast<to=1>(g); scale = Add(weight, one); scaled = Mul(unit, scale); y = Cast<to=10>(scaled)",
    ],
    ids=["Llama's", "Gemma's"],
)
def test_a_half_precision_rms_norm_takes_in_its_casts(rest):
    lines = f"x = Cast<to=1>(h); {MEAN_SQUARE} root = Sqrt(shifted); unit = Div(x, root); {rest}"
    source = model_of("float16[2,6] h", lines, axes=[-1], g=floats(6).astype(np.float16), **NUMBERS)
    assert op_types(fused(source)) == ["RMSNormalization"]
    assert_agrees_with_onnx_runtime(source, tolerance=2e-3)


@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 3)], ids=["rows", "classes in the middle"])
@pytest.mark.parametrize(
    "lines",
    [
        "y = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, t)",
        "l = LogSoftmax<axis=1>(x); y = NegativeLogLikelihoodLoss<ignore_index=-100>(l, t, by_class)",
    ],
    ids=["one op", "two ops with weights"],
)
def test_a_cross_entropy_reads_its_logits_once(lines, shape):
    target = np.resize([4, -100, 0, 2, 1], (6, *shape[2:]))
    source = model_of(f"float{list(shape)} x, int64{list(target.shape)} t", lines, by_class=np.abs(floats(5)))
    found, inputs = op_types(fused(source)), {"x": floats(*shape), "t": target}
    assert (found.count("SoftmaxCrossEntropy"), found.count("LogSoftmax")) == (1, 0)
    assert_close(npulab.run(source, inputs).outputs, runtime_outputs(source, inputs))


HEADS = """
    qt = Transpose<perm=[0,2,1,3]>(q); kt = Transpose<perm=[0,2,3,1]>(k); vt = Transpose<perm=[0,2,1,3]>(v);
"""
EAGER = "s = MatMul(qt, kt); scaled = Div(s, three); masked = Add(scaled, mask); p = Softmax<axis=-1>(masked);"
SDPA = """
    qs = Mul(qt, half); ks = Mul(half, kt); s = MatMul(qs, ks); masked = Add(s, mask); raw = Softmax<axis=3>(masked)
    bad = IsNaN(raw); p = Where(bad, zero, raw);
"""
CAPPED = """
    s = MatMul(qt, kt); t = Tanh(s); seen = Greater(mask, zero); masked = Where(seen, t, low); p = Softmax(masked);
"""
MERGE = "context = MatMul(p, vt); y = Transpose<perm=[0,2,1,3]>(context)"


def attention(lines, outputs="y", key_heads=4, **more):
    inputs = f"float[2,5,4,8] q, float[2,7,{key_heads},8] k, float[2,7,{key_heads},6] v, float[2,1,1,7] mask"
    return model_of(inputs, lines, outputs, zero=0.0, low=-1e4, **NUMBERS, **more)


def shapes_of_work(model):
    (work,) = (task.work for task in data_tasks(model).values() if task.op == "Attention")
    return [type.shape for type in (*work.inputs[:3], *work.outputs)]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (EAGER, ["y = Attention(q, k, v, mask)"]),
        (SDPA, ["y = Attention(q, k, v, mask)"]),
        (CAPPED, ["seen = Greater(mask, zero)", "y = Attention(q, k, v, seen)"]),
        (EAGER.replace("Add(scaled, mask)", "Mul(scaled, mask)"), ["y = FusedAttention(q, k, v, mask, three)"]),
    ],
    ids=["eager", "sdpa", "capped and masked by selection", "an odd mask"],
)
def test_attention_becomes_one_kernel_with_the_moves_of_its_heads(scores, expected):
    assert_fuses(attention(HEADS + scores + MERGE), expected)


def test_attention_states_its_work_by_batch_head_position_and_depth():
    model = npulab.compile(attention(HEADS + EAGER + MERGE))
    assert shapes_of_work(model) == [(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6), (2, 4, 5, 6)]


def test_attention_reads_grouped_keys_and_values_without_repeating_them():
    def repeated(x):
        return f"{x}u = Unsqueeze({x}g, third); {x}e = Expand({x}u, twice); {x}t = Reshape({x}e, {x}_shape);"

    lines = HEADS.replace("kt =", "kg =").replace("vt =", "vg =") + repeated("k") + repeated("v") + EAGER + MERGE
    shapes = {"third": [2], "twice": [1, 1, 2, 1, 1], "k_shape": [2, 4, 8, 7], "v_shape": [2, 4, 7, 6]}
    model = assert_agrees_with_onnx_runtime(attention(lines, key_heads=2, **shapes))
    assert list(data_tasks(model)) == ["s"]
    assert shapes_of_work(model)[1:3] == [(2, 2, 7, 8), (2, 2, 7, 6)]


def test_attention_with_its_heads_folded_into_the_batch_becomes_one_kernel():
    lines = """
        kt = Transpose<perm=[0,2,1]>(k); s = MatMul(q, kt); wide = Reshape(s, by_head); masked = Add(wide, mask)
        flat = Reshape(masked, folded); p = Softmax(flat); c = MatMul(p, v); r = Reshape(c, by_head)
        y = Transpose<perm=[0,2,1,3]>(r)
    """
    inputs = "float[6,5,8] q, float[6,7,8] k, float[6,7,4] v, float[2,1,5,7] mask"
    source = model_of(inputs, lines, by_head=[2, 3, 5, -1], folded=[6, 5, 7])
    assert op_types_of(assert_agrees_with_onnx_runtime(source)) == {"s": "Attention", "y": "Transpose"}


def op_types_of(model):
    return {name: task.op for name, task in data_tasks(model).items()}


def test_keys_that_are_returned_for_a_cache_are_read_where_they_lie():
    source = attention(HEADS + EAGER + MERGE, "y, kt")
    assert outline(fused(source)) == ["kt = Transpose(k)", "y = Attention(q, k, v, mask)"]


@pytest.mark.parametrize(
    "source",
    [
        attention(HEADS + EAGER + MERGE, "y, p"),
        attention(HEADS + EAGER + MERGE, "y, s"),
        attention(HEADS + EAGER.replace("axis=-1", "axis=2") + MERGE),
        attention(HEADS + EAGER.replace("Softmax", "LogSoftmax") + MERGE),
        model_of("float[4,4] x", "s = MatMul(x, x); p = Softmax(s); y = MatMul(p, p)"),
    ],
    ids=["returned weights", "returned scores", "another axis", "another normaliser", "weights that are the values"],
)
def test_what_only_resembles_attention_stays(source):
    assert_declines("attention", source)
