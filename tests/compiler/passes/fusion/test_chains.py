"""Elementwise chains and repeated nodes, and the order and the options that every pass respects."""

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Graph, ShapeError
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.activations import Abs, Neg
from npulab.compiler.ops.fused import MAX_OPS, Fused
from npulab.compiler.options import Precision
from tests.support.builds import data_tasks
from tests.support.fusing import assert_agrees_with_onnx_runtime, assert_fuses, fused, model_of, op_types, outline
from tests.support.onnx_models import assert_close, floats
from tests.support.training import batch_of, mlp, rows_of


def square(lines, outputs="y", **weights):
    return model_of("float[4,4] x, float[4] row", lines, outputs, first=[0], last=[1], **weights)


def graph(*lines):
    return npulab.parse_graph("\n".join(["x = Input(type=f32[4,4])", *lines]))


def ops_of_tasks(source, **options):
    tasks = data_tasks(npulab.compile(source, **options)).values()
    return [task.op for task in tasks if task.op not in ("Cast", "TransData")]


@pytest.mark.parametrize(
    ("lines", "outputs", "expected"),
    [
        ("a = Abs(x); b = Exp(a); y = Add(b, row)", "y", ["y = FusionOp_Abs_Exp_Add(x, row)"]),
        ("a = Abs(x); b = Exp(a); c = Neg(a); y = Sub(c, b)", "y", ["y = FusionOp_Abs_Exp_Neg_Sub(x)"]),
        ("a = Less(x, row); y = Where(a, x, row)", "y", ["y = FusionOp_Less_Where(x, row)"]),
        ("a = Abs(x); b = Exp(a); y = Neg(b)", "y, a", ["a = Abs(x)", "y = FusionOp_Exp_Neg(a)"]),
        ("a = Abs(x); y = Exp(a); u = Neg(a)", "y, u", ["a = Abs(x)", "y = Exp(a)", "u = Neg(a)"]),
        ("a = Exp(row); b = Add(x, a); y = Neg(b)", "y", ["a = Exp(row)", "y = FusionOp_Add_Neg(x, a)"]),
        (
            "a = Abs(x); m = ReduceMax(a, last); b = Sub(a, m); y = Exp(b)",
            "y",
            ["a = Abs(x)", "m = ReduceMax(a)", "y = FusionOp_Sub_Exp(a, m)"],
        ),
        (
            "r = ReduceSum(x, first); c = ReduceSum(x, last); a = Add(r, c); y = Neg(a)",
            "y",
            ["r = ReduceSum(x)", "c = ReduceSum(x)", "y = FusionOp_Add_Neg(r, c)"],
        ),
    ],
    ids=["a line", "a diamond", "a mask", "an output", "a fork", "a broadcast", "around a reduction", "two axes"],
)
def test_elementwise_ops_join_and_what_others_read_stays(lines, outputs, expected):
    assert_fuses(square(lines, outputs), expected)


def test_integers_wrap_and_round_inside_a_chain_as_they_do_alone():
    source = graph(
        "n = Input(type=i8[4])",
        "d = Constant(weight=i8[1]([-3]))",
        "a = Mul(n, n)",
        "y = Div(a, d)",
        "return y",
    )
    run = npulab.run(source, {"x": floats(4, 4), "n": np.int8([2, 10, 12, 16])})
    assert op_types(fused(source)) == ["FusionOp_Mul_Div"]
    assert run.outputs["y"].tolist() == [-1, -33, 37, 0]


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    (value,) = inputs = graph("return x").inputs
    for _ in range(100 * MAX_OPS):
        value = Abs()(Neg()(value))
    assert [len(node.op.ops) for node in fused(Graph(inputs, {"y": value})).nodes[1:]] == [MAX_OPS] * 200


def test_a_node_that_holds_a_graph_infers_through_it_and_is_one_launch():
    source = graph(
        "z = Input(type=f32[2,1,1])", "y = Fused(x, z, ops=(Add(), Mul()), reads=((0,1), (2,0)))", "return y"
    )
    x, z = floats(4, 4), floats(2, 1, 1)
    assert ops_of_tasks(source) == ["FusionOp_Add_Mul"]
    assert_close(npulab.run(source, {"x": x, "z": z}).outputs, {"y": (x + z) * x})


@pytest.mark.parametrize(("reads", "message"), [(((1,),), "only 1 values come before"), ((), "the reads of each")])
def test_a_badly_wired_inner_graph_is_refused(reads, message):
    with pytest.raises(ShapeError, match=message):
        Fused((Neg(),), reads)(*graph("return x").inputs)


def test_repeated_nodes_run_once_and_their_task_answers_to_each_name():
    lines = "a = Add(x, p); b = Add(x, q); s = Softmax(a); t = Softmax(b); y = MatMul(s, t)"
    model = assert_agrees_with_onnx_runtime(square(lines, p=2.0, q=2.0), fp_point="b")
    assert {name: task.nodes for name, task in data_tasks(model).items()} == {
        "a": ("a", "b"),
        "s": ("s", "t"),
        "y": ("y",),
    }


@pytest.mark.parametrize(
    "lines",
    [
        ["a = Softmax(x, axis=0)", "b = Softmax(x, axis=1)"],
        ["a = RandomUniformLike(x)", "b = RandomUniformLike(x)"],
        ["a, m = Dropout(x)", "b, n = Dropout(x)"],
        ["a = AllReduce(x, groups=((0, 1),))", "b = AllReduce(x, groups=((0, 1),))"],
        ["a = Clear(type=f32[4])", "b = Clear(type=f32[4])"],
        ["e = Exp(x)", "a = Neg(x)", "b = Neg(x, after=[e])"],
        ["p = Constant(weight=f32[()](0.0))", "q = Constant(weight=f32[()](-0.0))", "a = Div(x, p)", "b = Div(x, q)"],
        ["p = Constant(weight=f32[4](1))", "q = Constant(weight=f32[4](1))", "a = Add(x, p)", "b = Add(x, q)"],
    ],
    ids=[
        "attributes",
        "draws",
        "dropouts",
        "collectives",
        "accumulators",
        "control edges",
        "signed zeros",
        "parameters",
    ],
)
def test_nodes_that_only_look_alike_stay_apart(lines):
    outputs = fused(graph(*lines, "return a, b")).outputs
    assert outputs["a"] is not outputs["b"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["a = Abs(x, after=[e])", "y = Neg(a)"], ["Softmax", "Abs", "Neg"]),
        (["a = Abs(x)", "y = Neg(a, after=[e])"], ["Softmax", "Abs", "Neg"]),
        (["a = Abs(x)", "s = Softmax(e, after=[a])", "y = Add(a, s)"], ["Softmax", "Abs", "Softmax", "Add"]),
        (["t = Transpose(x, after=[e])", "y = MatMul(t, x)"], ["Softmax", "Transpose", "MatMul"]),
        (["a = MatMul(x, x, after=[e])", "y = Neg(a)"], ["Softmax", "MatMul", "Neg"]),
        (["a = Identity(x, after=[e])", "y = Flatten(a, after=[e])"], ["Softmax", "Identity", "Flatten"]),
    ],
    ids=["into the first", "into the last", "out of the first", "into a transpose", "into a product", "into views"],
)
def test_no_kernel_spans_a_control_edge(lines, expected):
    assert op_types(fused(graph("e = Softmax(x)", *lines, "return y"))) == expected


def test_a_control_edge_from_the_end_of_a_chain_leaves_from_its_kernel():
    y = fused(graph("a = Abs(x)", "b = Neg(a)", "y = Exp(x, after=[b])", "return y")).outputs["y"]
    assert [node.op.type_name for node in y.node.after] == ["FusionOp_Abs_Neg"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [("Neg(v)", "Add(old, new)", lambda x: x - 1), ("Transpose(v)", "MatMul(old, new)", lambda x: np.ones_like(x) @ x)],
    ids=["a chain", "a transpose"],
)
def test_a_variables_old_value_is_still_read_before_its_update(before, after, expected):
    lines = "v = Variable(initial=f32[4,4](1), name='v')", f"old = {before}", "new = Assign(v, x)", f"y = {after}"
    x = floats(4, 4)
    assert_close(npulab.run(graph(*lines, "return y"), {"x": x}).outputs, {"y": expected(x)})


DENSE = graph("m = MatMul(x, x)", "a = Relu(m)", "b = Exp(a)", "c = Log(b)", "y = Neg(c)", "return y")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["FusionOp_MatMul_Relu_Exp_Log_Neg"]),
        ({"precision": "fp16"}, ["FusionOp_MatMul_Relu_Exp_Log_Neg"]),
        ({"precision": "mixed"}, ["FusionOp_MatMul_Relu", "FusionOp_Exp_Log", "Neg"]),
        ({"keep_dtype": "b"}, ["FusionOp_MatMul_Relu_Exp_Log_Neg"]),
        ({"precision": "fp16", "keep_dtype": "b"}, ["FusionOp_MatMul_Relu", "Exp", "FusionOp_Log_Neg"]),
        ({"precision": "fp16", "keep_dtype": "m*"}, ["MatMul", "FusionOp_Relu_Exp_Log_Neg"]),
        ({"disable_passes": "matmul-epilogue"}, ["MatMul", "FusionOp_Relu_Exp_Log_Neg"]),
        ({"disable_passes": "fusion"}, ["MatMul", "Relu", "Exp", "Log", "Neg"]),
    ],
    ids=str,
)
def test_options_decide_what_may_share_a_kernel(options, expected):
    assert ops_of_tasks(DENSE, **options) == expected


def test_a_chain_is_as_careful_as_its_riskiest_op_and_an_epilogue_gains_with_its_product():
    chain, dense = (fused(DENSE, disable_passes=off).outputs["y"].op for off in (["matmul-epilogue"], []))
    assert (chain.narrowing(), dense.narrowing()) == (Narrowing.RISKY, Narrowing.GAINS)


def test_each_pass_reports_the_places_that_it_changed():
    rewrites = npulab.compile(DENSE, precision=Precision.MIXED).rewrites
    assert {name: count for name, count in rewrites.items() if count} == {"matmul-epilogue": 1, "elementwise": 1}


def test_a_tensor_that_ends_a_kernel_keeps_its_name_and_can_be_asked_for():
    assert outline(fused(DENSE)) == ["y = FusionOp_MatMul_Relu_Exp_Log_Neg(x, x)"]
    assert ops_of_tasks(DENSE, outputs="a;y") == ["FusionOp_MatMul_Relu", "FusionOp_Exp_Log_Neg"]


def test_a_fused_training_step_learns_the_same_and_no_bucket_waits_for_more_products():
    runs = [
        npulab.train(mlp(3), batch_of(), ranks=2, steps=2, bucket_mb=0, streams="single", disable_passes=off)
        for off in ("fusion", ())
    ]
    plain, joined = ([row["op"] for row in rows_of(run, rank=0, step=0) if row["op"]] for run in runs)

    def products_before_each_reduce(ops):
        return np.cumsum(["MatMul" in op for op in ops])[np.equal(ops, "AllReduce")]

    assert len(joined) < len(plain)
    assert all(products_before_each_reduce(joined) <= products_before_each_reduce(plain))
    assert_close(runs[1].weights, runs[0].weights)
