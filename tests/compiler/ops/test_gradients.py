"""Every gradient rule against central differences, in float64."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Op, Weight
from npulab.compiler.graph.registry import OPS
from npulab.compiler.ops.assertions import After
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.random import Distribution
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import GradientBarrier
from npulab.compiler.training.autodiff import backpropagate
from tests.support.graphs import evaluate

STEP = 1e-6


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


X, ROW, COLUMN = normal(2, 3, 4), normal(4), normal(3, 1)
POSITIVE, IMAGE, SIGNAL = np.abs(X) + 0.5, normal(2, 2, 5, 4), normal(2, 4, 5)
HEADS = normal(1, 4, 2, 3), normal(1, 2, 3, 3), normal(1, 2, 3, 2)
TOKENS = normal(2, 4, 4, 3), normal(2, 4, 2, 3), normal(2, 4, 2, 2)
SMOOTH = "Relu LeakyRelu Elu Sigmoid HardSigmoid HardSwish Swish Softplus Tanh Erf Gelu Exp Abs Neg Sin Cos"
REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceL2", "ReduceMax", "ReduceMin"]
WINDOWS = ["", "strides=(2,3), pads=(1,0,2,1)", "dilations=(2,1)", "auto_pad='SAME_LOWER', strides=(2,1)"]
MATRICES = [
    ((3, 4), (4, 2), ""),
    ((4, 3), (4, 2), "transA=True"),
    ((3, 4), (2, 4), "transB=True"),
    ((2, 3, 4), (4, 2), ""),
    ((2, 3, 4), (2, 4), "transB=True"),
    ((2, 4, 3), (2, 4), "transA=True, transB=True"),
    ((3, 4), (2, 4, 2), ""),
    ((2, 1, 3, 4), (3, 4, 2), ""),
    ((4,), (2, 4, 3), ""),
    ((2, 3, 4), (4,), ""),
    ((4,), (4,), ""),
]

# A node on the inputs a, b, c and d, and their values.
CASES = [
    *((f"{op}(a)", 3 * X) for op in SMOOTH.split()),
    *((f"{op}(a)", 3 * X) for op in ("Floor", "Ceil", "Round", "Sign")),
    *((f"{op}(a)", POSITIVE) for op in ("Log", "Sqrt", "Reciprocal")),
    *((f"{op}(a, alpha=0.3)", X) for op in ("LeakyRelu", "Elu", "Swish", "HardSigmoid")),
    ("LeakyRelu(a, alpha=-2.0)", X),
    ("Gelu(a, approximate='tanh')", 2 * X),
    *((f"Clip(a, {bounds})", X) for bounds in ("min=-0.5, max=0.7", "min=-inf, max=0", "min=1, max=-1")),
    *((f"{op}(a, b)", COLUMN, X) for op in ("Add", "Sub", "Mul", "Max", "Min")),
    *((f"{op}(a, b, c)", ROW, COLUMN, X) for op in ("Sum", "Max", "Min")),
    *((f"{op}(a, a)", X) for op in ("Add", "Mul", "Max")),
    ("Div(a, b)", COLUMN, POSITIVE),
    ("Div(a, b)", X, np.array(2.0)),
    ("Pow(a, b)", POSITIVE, ROW),
    ("Pow(a, b)", X, np.array(3)),
    ("Pow(a, b)", np.zeros(3), np.array([0, 1, 2])),
    ("PRelu(a, b)", X, COLUMN),
    ("Where(a, b, c)", X > 0, ROW, COLUMN),
    ("Cast(a, to=f64)", X),
    ("Expand(a, shape=(2,1,4))", COLUMN),
    *((f"{op}(a)", COLUMN) for op in ("Identity", "Squeeze", "Copy", "GetNext")),
    ("Reshape(a, shape=(0,-1))", X),
    ("Flatten(a, axis=2)", X),
    ("Unsqueeze(a, axes=(0,-1))", X),
    *((f"{op}(a, {axes})", X) for op in REDUCTIONS for axes in ("", "axes=(-1,0), keepdims=False", "axes=(1,)")),
    *((f"{op}(a, noop_with_empty_axes=True)", ROW) for op in REDUCTIONS),
    ("ReduceMax(a)", np.array([1.0, 2.0, 2.0])),
    ("ReduceL2(a, axes=(1,))", np.array([[0.0, 0.0], [3.0, 4.0]])),
    *((f"{op}(a, axis={axis})", X) for op in ("Softmax", "LogSoftmax") for axis in (1, -1)),
    ("SoftmaxCrossEntropy(a, b)", X, np.array([[0, 3, 1], [2, 2, 0]])),
    *((f"MatMul(a, b, {flags})", normal(*a), normal(*b, seed=1)) for a, b, flags in MATRICES),
    ("Gemm(a, b)", normal(3, 4), normal(4, 2)),
    ("Gemm(a, b, c, transA=True, transB=True, alpha=0.5, beta=-2.0)", normal(4, 3), normal(2, 4), COLUMN),
    *((f"Conv(a, b, c, {window})", IMAGE, normal(3, 2, 3, 2), normal(3)) for window in WINDOWS),
    ("Conv(a, b, group=2, strides=(3,))", SIGNAL, normal(6, 2, 1)),
    *((f"ConvTranspose(a, b, c, {window})", IMAGE, normal(2, 3, 3, 2), normal(3)) for window in WINDOWS),
    ("ConvTranspose(a, b, group=2, strides=(2,), output_padding=(1,))", SIGNAL, normal(4, 3, 2)),
    ("ConvTranspose(a, b, strides=(2,), output_shape=(11,))", SIGNAL, normal(4, 1, 2)),
    *((f"{op}(a, kernel_shape=(3,2), {window})", IMAGE) for op in ("MaxPool", "AveragePool") for window in WINDOWS),
    ("MaxPool(a, kernel_shape=(2,), strides=(2,), ceil_mode=True)", SIGNAL),
    ("AveragePool(a, kernel_shape=(3,), strides=(2,), pads=(1,0), ceil_mode=True, count_include_pad=True)", SIGNAL),
    *((f"{op}(a)", IMAGE) for op in ("GlobalAveragePool", "GlobalMaxPool")),
    *((f"Gather(a, b, axis={axis})", X, np.array([[1, -1], [0, 1]])) for axis in (0, -2)),
    ("Gather(a, b, axis=2)", X, np.array(3)),
    ("GatherElements(a, b, axis=-1)", X, np.array([[[3, -1], [0, 1]]])),
    ("Transpose(a)", X),
    ("Transpose(a, perm=(1,2,0))", X),
    ("Concat(a, b, a, axis=-2)", X, normal(2, 1, 4)),
    ("Split(a, axis=-1, split=(1,2,1))", X),
    ("Slice(a, starts=(-1,1), ends=(-9,9), axes=(2,1), steps=(-2,1))", X),
    ("Pad(a, pads=(1,-1,0,2), axes=(0,-1), constant_value=3.0)", X),
    ("Pad(a, pads=(5,-2))", ROW),
    ("Pad(a, pads=(1,2,0,1), axes=(0,-1), mode='reflect')", X),
    ("Pad(a, pads=(2,-1,3,2), axes=(0,-1), mode='edge')", X),
    ("Pad(a, pads=(7,2), mode='wrap')", ROW),
    ("Tile(a, repeats=(2,1,3))", X),
    ("LayerNormalization(a, b, c)", X, ROW, normal(4, seed=1)),
    ("LayerNormalization(a, b, axis=1, epsilon=0.1)", X, COLUMN),
    ("RMSNormalization(a, b, axis=-2)", X, normal(3, 4)),
    ("InstanceNormalization(a, b, c)", SIGNAL, ROW, normal(4, seed=1)),
    ("BatchNormalization(a, b, c, d, e)", SIGNAL, ROW, normal(4, seed=1), normal(4, seed=2), 1 + ROW**2),
    *(("BatchNormalization(a, b, c, training_mode=True)", x, ROW, normal(4, seed=1)) for x in (SIGNAL, normal(3, 4))),
    *((f"LRN(a, size={size}, alpha=0.5, beta=0.6, bias=2.0)", SIGNAL) for size in (2, 3)),
    ("Dropout(a, ratio=0.4)", X),
    *((f"{op}(a)", ROW) for op in ("Atan", "Sinh", "Cosh", "Asinh", "Expm1", "Softsign", "Mish")),
    *((f"{op}(a)", np.tanh(ROW)) for op in ("Tan", "Asin", "Acos", "Atanh", "Log1p")),
    ("Acosh(a)", POSITIVE + 1),
    *((f"{op}(a, alpha=0.3)", X) for op in ("Selu", "Celu", "ThresholdedRelu")),
    ("Mean(a, b, c)", ROW, COLUMN, X),
    *((f"{op}(a, axes=(-1,0), keepdims=False)", X) for op in ("ReduceL1", "ReduceSumSquare", "ReduceLogSumExp")),
    ("ReduceLogSum(a, axes=(1,))", POSITIVE),
    *((f"CumSum(a, b, {flags})", X, np.array(1)) for flags in ("", "exclusive=True, reverse=True")),
    *((f"LpNormalization(a, axis=1, p={p})", X) for p in (1, 2)),
    ("GroupNormalization(a, b, c, num_groups=2)", SIGNAL, ROW, normal(4, seed=1)),
    ("TopK(a, K=2, axis=1)", X),
    ("Trilu(a, b, upper=False)", X, np.array(1)),
    ("GatherND(a, b, batch_dims=1)", X, np.array([[[1], [1]], [[-1], [0]]])),
    ("ScatterND(a, b, c)", X, np.array([[1, -1], [0, 1]]), normal(2, 4)),
    ("ScatterElements(a, b, c, reduction='add')", ROW, np.array([1, 1, 3]), normal(3)),
    ("DepthToSpace(a, blocksize=2, mode='CRD')", normal(1, 8, 2, 1)),
    ("SpaceToDepth(a, blocksize=2)", normal(1, 2, 2, 4)),
    ("ReverseSequence(a, b)", X, np.array([2, 1, 2])),
    ("Einsum(a, b, equation='bij,bkj->bik')", X, normal(1, 2, 4)),
    ("Einsum(a, b, c, equation='...j,k,ij->k')", X, normal(2), COLUMN),
    *((f"Resize(a, scales=(1,0.7,1.6), mode='{mode}')", X) for mode in ("nearest", "linear", "cubic")),
    ("Resize(a, sizes=(5,), roi=(0.2,1.4), mode='linear', coordinate_transformation_mode='tf_crop_and_resize')", ROW),
    ("Attention(a, b, c, is_causal=True, past_length=1)", *HEADS),
    ("Attention(a, b, c, d, softcap=1.5, scale=0.7)", *HEADS, normal(2, 3)),
    ("Attention(a, b, c, d)", *HEADS, np.array([[True, False, True], [False, False, False]])),
    ("Attention(a, b, c, is_causal=True, left_window_size=1, layout='BSND')", *TOKENS),
    ("Attention(a, b, c, None, d, is_causal=True)", *HEADS, np.array([2])),
    ("Attention(a, b, c, None, None, d, dropout=0.4)", *HEADS, np.array(7)),
    *((f"{op}(a, b)", 2 * X, normal(2, 3, 4, seed=1)) for op in ("SwiGLU", "GeGLU")),
    ("Attention(a, b, c, d, is_causal=True, hidden_score=-9.0)", *HEADS, np.array([False, True, True])),
    ("Attention(a, b, c, d, hidden_score=-9.0, adds_hidden_score=True)", *HEADS, np.array([[False], [True]])),
    ("RotaryMul(a, b, c)", X, ROW, normal(3, 4)),
    ("SafeSoftmax(a, axis=1)", X),
    ("GemmaRMSNorm(a, b)", X, ROW),
    ("Embedding(a, b)", normal(3, 2), np.array([[2, 0, 2]])),
    *((f"MoeGating(a, top_k=2, renormalize={flag})", normal(3, 4)) for flag in (False, True)),
    ("MoePermute(a, b, experts=4)", normal(3, 2), np.int32([[3, 0], [0, 1], [1, 3]])),
    ("MoeRegroup(a, b, ranks=2)", normal(7, 2), np.int32([1, 2, 2, 1])),
    ("MoeUnpermute(a, b, c)", normal(6, 2), np.int32([[4, 0], [1, 2], [3, 5]]), normal(3, 2)),
    ("ExpertMatMul(a, b, c)", normal(5, 2), normal(3, 2, 4), np.int32([2, 0, 3])),
    ("ExpertMatMul(a, b, c, transB=True)", normal(5, 4), normal(3, 2, 4), np.int32([2, 0, 3])),
]
OUTPUTS = {
    "AssignCache": "y, z",
    "MoeGating": "y, experts",
    "MoePermute": "y, rows, counts",
    "Split": "_, y, z",
    "Dropout": "y, mask",
    "TopK": "y, indices",
}


def op_type(call):
    return call.partition("(")[0]


def graph_of(call, inputs):
    declared = [f"{name} = Input(type={array.dtype}[{array.shape}])" for name, array in inputs.items()]
    outputs = OUTPUTS.get(op_type(call), "y")
    results = "y, z" if "z" in outputs else "y"
    return npulab.parse_graph("\n".join([*declared, f"{outputs} = {call}", f"return {results}"]))


def gradients(graph, inputs, directions):
    """Of the sum of each output times its direction. Zero for an input that gets none."""
    seeds = {value: Constant(Weight.of(directions[name]))() for name, value in graph.outputs.items()}
    sources = {value for value in graph.inputs if value.dtype.kind == "f"}
    delivered = {source.name: grad for source, grad in backpropagate(graph.nodes, seeds, sources).gradients.items()}
    zeros = {value.name: np.zeros(value.shape) for value in sources}
    return zeros | evaluate(replace(graph, outputs=delivered), inputs)


def central_differences(graph, inputs, directions, name):
    def loss(index, step):
        moved = inputs[name].copy()
        moved[index] += step
        return sum((y * directions[output]).sum() for output, y in evaluate(graph, inputs | {name: moved}).items())

    slopes = [(loss(index, STEP) - loss(index, -STEP)) / (2 * STEP) for index in np.ndindex(inputs[name].shape)]
    return np.reshape(slopes, inputs[name].shape)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].replace(" ", ""))
def test_a_gradient_matches_central_differences(case):
    call, inputs = case[0], dict(zip("abcde", case[1:], strict=False))
    graph = graph_of(call, inputs)
    directions = {name: normal(*value.shape, seed=ord(name)) for name, value in graph.outputs.items()}
    found = gradients(graph, inputs, directions)
    assert found
    for name, gradient in found.items():
        expected = central_differences(graph, inputs, directions, name)
        np.testing.assert_allclose(gradient, expected, rtol=1e-6, atol=1e-7, err_msg=name, strict=True)


def test_every_gradient_rule_has_a_case():
    """Collectives need several ranks, and are tested with those. A Relabel is made after gradients are taken."""
    apart = Communication | GradientBarrier | After | Distribution  # none has a gradient that differences could check
    rules = {name for name, op in OPS.items() if op.gradient is not Op.gradient and not issubclass(op, apart)}
    assert rules - {op_type(call) for call, *_ in CASES} == {"Relabel", "RotaryEmbedding", "ScatterAdd"}


def test_each_update_of_a_scattered_sum_gets_the_gradient_of_its_place():
    inputs = {"a": np.zeros(3), "b": np.array([[2], [0], [2]]), "c": normal(3)}
    found = gradients(graph_of("ScatterAdd(a, b, c, forward=GatherND())", inputs), inputs, {"y": np.array([5.0, 6, 7])})
    assert found["c"].tolist() == [7, 5, 7]


def test_the_gradient_of_a_rotary_embedding_matches_central_differences_and_leaves_its_tables_fixed():
    inputs = {"a": X, "b": normal(5, 1), "c": normal(5, 1, seed=1), "d": np.array([[4, 0, 2]])}
    graph, directions = graph_of("RotaryEmbedding(a, b, c, d, num_heads=2)", inputs), {"y": normal(2, 3, 4, seed=1)}
    found = gradients(graph, inputs, directions)
    np.testing.assert_allclose(found["a"], central_differences(graph, inputs, directions, "a"), rtol=1e-6)
    assert not np.any([found["b"], found["c"]])


@pytest.mark.parametrize(
    ("call", "inputs", "expected"),
    [
        ("Relu(a)", {"a": np.zeros(1)}, {"a": [0]}),
        ("Abs(a)", {"a": np.zeros(1)}, {"a": [0]}),
        ("Pow(a, b)", {"a": np.zeros(1), "b": np.array([2.0])}, {"a": [0], "b": [0]}),
        ("Max(a, b)", {"a": np.ones(1), "b": np.ones(1)}, {"a": [0.5], "b": [0.5]}),
        ("MaxPool(a, kernel_shape=(3,), pads=(1,0))", {"a": np.zeros((1, 1, 2))}, {"a": [[[1, 0]]]}),
    ],
)
def test_at_a_corner_the_gradient_is_the_one_that_pytorch_picks(call, inputs, expected):
    graph = graph_of(call, inputs)
    found = gradients(graph, inputs, {"y": np.ones(graph.outputs["y"].shape)})
    assert {name: gradient.tolist() for name, gradient in found.items()} == expected


def test_the_gradient_of_a_cast_has_the_dtype_of_its_input():
    inputs = {"a": np.float16([1, 2])}
    found = gradients(graph_of("Cast(a, to=f32)", inputs), inputs, {"y": np.float32([3, 4])})
    np.testing.assert_array_equal(found["a"], np.float16([3, 4]), strict=True)


def test_an_op_without_a_rule_is_named():
    graph = graph_of("ReduceProd(a)", {"a": ROW})
    with pytest.raises(npulab.InputError, match="node 'y': ReduceProd has no gradient"):
        gradients(graph, {"a": ROW}, {"y": np.ones(graph.outputs["y"].shape)})
