"""What joins a convolution or a product: folded constants, epilogues, transposes and reshapes."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Weight
from npulab.compiler.graph.weights import Stored
from npulab.compiler.ops.storage import Constant
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.program.work import Engine, OpClass
from tests.support.builds import data_tasks
from tests.support.fusing import (
    assert_agrees_with_onnx_runtime,
    assert_declines,
    assert_fuses,
    fused,
    model_of,
    op_types,
)
from tests.support.onnx_models import floats

CONV = "c = Conv<pads=[1,1,1,1]>(x, w);"
NORM = "BatchNormalization<epsilon=0.1>(c, gain, shift, mean, variance)"
BLOCK = f"{CONV} n = {NORM}; r = Add(n, x); y = Relu(r)"


def convolution(lines, outputs="y", **changes):
    vectors = {name: floats(4, seed=seed) for seed, name in enumerate(["bias", "gain", "shift", "mean"])}
    weights = {"w": floats(4, 4, 3, 3), "variance": np.abs(floats(4)), "each": floats(4, 1, 1), **vectors} | changes
    return model_of("float[2,4,4,4] x", lines, outputs, **weights)


@pytest.mark.parametrize(
    ("lines", "changes"),
    [
        (f"c = Conv(x, w); y = {NORM}", {}),
        (f"c = Conv(x, w, bias); y = {NORM}", {}),
        (f"c = Conv<group=4>(x, w); y = {NORM}", {"w": floats(4, 1, 3, 3)}),
        (f"c = ConvTranspose(x, w, bias); y = {NORM}", {}),
        (f"c = ConvTranspose<group=2>(x, w); y = {NORM}", {"w": floats(4, 2, 3, 3)}),
        (f"c = Conv(x, w, bias); n = {NORM}; m = Mul(each, n); y = Add(m, each)", {}),
        ("c = Conv(x, w); y = Mul(c, each)", {"each": 3.0}),
    ],
    ids=["plain", "biased", "depthwise", "transposed", "transposed in groups", "as from Caffe", "a scalar"],
)
def test_a_batch_norm_folds_into_the_filters_and_bias(lines, changes):
    op = "ConvTranspose" if "Transpose" in lines else "Conv"
    assert_fuses(convolution(lines, **changes), [f"y = {op}(x, c/filters:0, c/bias:0)"])


def test_an_added_bias_leaves_the_filters_as_they_are():
    assert_fuses(convolution("c = Conv(x, w); y = Add(c, each)"), ["y = Conv(x, w, c/bias:0)"])


@pytest.mark.parametrize(
    "source",
    [
        convolution(f"{CONV} y = {NORM}", "y, c"),
        convolution(f"{CONV} n = {NORM}; y = Add(n, c)"),
        convolution(f"{CONV} y = Add(c, bias)"),
        convolution(f"{CONV} y = Mul(c, each)", each=floats(2, 4, 1, 1)),
        convolution("c = Conv(x, x); y = Mul(c, each)", each=2.0),
        convolution("c = Conv(x, w); y = Mul(c, each)", w=floats(1, 4, 3, 3)),
    ],
    ids=["an output", "a second reader", "by column", "by image", "computed filters", "a channel that is broadcast"],
)
def test_what_is_not_a_private_constant_for_each_channel_is_not_folded(source):
    assert_declines("conv-batch-norm", source)


def test_folding_reads_no_weight():
    def unreadable(node, copy):
        if not isinstance(node.op, Constant):
            return copy
        return replace(node.op, weight=Weight(node.output.type, Stored(pytest.fail))).node()

    graph = rebuild(fused(convolution(BLOCK), disable_passes=["all"]), unreadable)
    assert op_types(fused(graph)) == ["FusionOp_Conv_Add_Relu"]


def test_a_residual_block_is_one_task_that_is_named_for_its_convolution_and_lists_every_node():
    model = assert_agrees_with_onnx_runtime(convolution(BLOCK))
    task = data_tasks(model)["c"]
    assert (task.op, task.nodes) == ("FusionOp_Conv_Add_Relu", ("c", "n", "r", "y"))
    assert (task.work.op_type, task.work.op_class, task.work.engine) == (task.op, OpClass.CONV, Engine.CUBE)


def test_a_sum_of_two_convolutions_joins_the_later_so_that_neither_waits():
    source = convolution("a = Conv(x, w); p = Relu(a); b = Conv(x, v); y = Add(p, b)", v=floats(4, 4, 3, 3, seed=1))
    assert_fuses(source, ["p = FusionOp_Conv_Relu(x, w)", "y = FusionOp_Conv_Add(x, v, p)"])


def product(lines, outputs="y", inputs="float[2,3,4] x, float[2,3,4] z"):
    shapes = {"rows": [6, 4], "back": [2, 3, 4], "flat": [24], "wide": [3, 8]}
    weights = {"w": floats(4, 4), "b": floats(4), "many": floats(5, 1, 1, 4), "by_row": floats(6, 4), "zero": 0.0}
    return model_of(inputs, lines, outputs, **weights, **shapes)


@pytest.mark.parametrize(
    ("lines", "outputs", "expected"),
    [
        ("a = Add(b, m); y = Tanh(a)", "y", ["y = FusionOp_MatMul_Add_Tanh(x, w, b)"]),
        ("s = Sigmoid(m); y = Mul(m, s)", "y", ["y = FusionOp_MatMul_Sigmoid_Mul(x, w)"]),
        ("y = Sub(x, m)", "y", ["y = FusionOp_MatMul_Sub(x, w)"]),
        ("a = Add(m, b); y = Tanh(a)", "y, a", ["a = FusionOp_MatMul_Add(x, w, b)", "y = Tanh(a)"]),
        ("y = Relu(m)", "y, m", ["m = MatMul(x, w)", "y = Relu(m)"]),
        ("y = Relu(m); u = Neg(m)", "y, u", ["m = MatMul(x, w)", "y = Relu(m)", "u = Neg(m)"]),
        ("y = Add(m, many)", "y", ["m = MatMul(x, w)", "y = Add(m, many)"]),
        ("y = Less(m, zero)", "y", ["m = MatMul(x, w)", "y = Less(m, zero)"]),
        ("s = Softmax(m); y = Add(m, s)", "y", ["m = MatMul(x, w)", "s = Softmax(m)", "y = Add(m, s)"]),
        ("s = Softmax(z); y = Add(m, s)", "y", ["m = MatMul(x, w)", "s = Softmax(z)", "y = Add(m, s)"]),
    ],
    ids=[
        "a bias and an activation",
        "a fork that joins",
        "an input that is also the residual",
        "up to an output",
        "none for a product that is an output",
        "none for a fork that stays open",
        "none that enlarges the result",
        "none that changes its dtype",
        "none that would close a cycle",
        "none that would wait for a later kernel",
    ],
)
def test_a_product_takes_an_epilogue(lines, outputs, expected):
    assert_fuses(product(f"m = MatMul(x, w); {lines}", outputs), expected)


def test_a_tensor_times_itself_keeps_both_operands_in_its_work():
    source = product("m = MatMul(x, x); y = Add(m, b)", inputs="float[4,4] x")
    assert_fuses(source, ["y = FusionOp_MatMul_Add(x, x, b)"])


def test_a_product_on_the_cpu_takes_no_epilogue():
    assert_declines("matmul-epilogue", product("m = MatMul(x, x); y = Neg(m)", inputs="double[4,4] x"))


SWAP = "Transpose<perm=[0,2,1]>"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (f"t = {SWAP}(x); y = MatMul(t, z)", ["y = MatMul(x, z)"]),
        (f"t = {SWAP}(z); y = MatMul(x, t)", ["y = MatMul(x, z)"]),
        (f"m = MatMul(x, w); y = {SWAP}(m)", ["y = MatMul(w, x)"]),
        (f"t = {SWAP}(z); m = MatMul(x, t); y = {SWAP}(m)", ["y = MatMul(z, x)"]),
        (f"t = {SWAP}(z); m = MatMul(t, x); y = {SWAP}(m)", ["y = MatMul(x, z)"]),
        (f"t = {SWAP}(x); a = MatMul(t, z); y = MatMul(a, t)", ["a = MatMul(x, z)", "y = MatMul(a, x)"]),
        (
            "r = Reshape(x, rows); t = Transpose(r); y = Gemm<transA=1>(t, w, b)",
            ["r = Reshape(x)", "y = Gemm(r, w, b)"],
        ),
    ],
    ids=["left", "right", "result", "right and result", "left and result", "shared", "one that undoes a flag"],
)
def test_a_product_transposes_for_free(lines, expected):
    assert_fuses(product(lines), expected)


def test_a_transpose_that_moves_the_batch_stays():
    assert_declines("matmul-transposes", product("t = Transpose<perm=[1,0,2]>(x); y = MatMul(t, w)"))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("a = Reshape(x, rows); c = Reshape(a, flat); y = Reshape(c, wide)", ["y = Reshape(x)"]),
        ("a = Relu(x); c = Reshape(a, rows); d = Reshape(c, back); y = Neg(d)", ["y = FusionOp_Relu_Neg(x)"]),
        (
            "r = Reshape(x, rows); m = Gemm(r, w, b); u = Reshape(m, back); y = Add(u, z)",
            ["y = FusionOp_Gemm_Add(x, w, b, z)"],
        ),
    ],
    ids=["three reshapes", "two that cancel", "a batch folded into rows"],
)
def test_reshapes_hide_nothing_from_the_other_passes(lines, expected):
    assert_fuses(product(lines), expected)


@pytest.mark.parametrize(
    "rest", ["m = Gemm(r, w, by_row); y = Reshape(m, back)", "m = Gemm(r, w); y = Reshape(m, wide)"]
)
def test_rows_stay_folded_under_a_bias_by_row_or_a_reshape_of_the_columns(rest):
    assert_declines("views", product(f"r = Reshape(x, rows); {rest}"))


def test_fused_kernels_survive_the_model_file(tmp_path):
    source = convolution(f"{CONV} n = {NORM}; k = Clip(n, low); m = MatMul(k, x); y = Elu<alpha=0.3>(m)", low=-np.inf)
    model = assert_agrees_with_onnx_runtime(source)
    model.save(tmp_path / "model.npum")
    np.testing.assert_array_equal(npulab.run(tmp_path / "model.npum").outputs["y"], npulab.run(model).outputs["y"])
