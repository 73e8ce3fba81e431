"""The text form reads back as the graph that printed it."""

import re
import textwrap
from dataclasses import replace

import pytest

import npulab
from npulab.compiler.frontend.onnx import OnnxSelection, OnnxSource
from npulab.compiler.ops.storage import zeros
from npulab.compiler.training.autodiff import backpropagate
from tests.support.onnx_models import onnx_model

TEXTS = {
    "attributes and gaps": """
        x = Input(type=f16[2,3])  # f16[2,3]
        a, b = Split(x, axis=1, split=(1, 2))  # f16[2,1], f16[2,2]
        c = Gemm(b, b, None, transB=True, alpha=-0.5)  # f16[2,2]
        d = Cast(c, to=bf16)  # bf16[2,2]
        e = Gelu(d, approximate='tanh')  # bf16[2,2]
        return e, a
    """,
    "weights": """
        listed = Constant(weight=i64[2,2]([[1, -2], [3, 4]]), name='w')  # i64[2,2]
        scalar = Constant(weight=bool[()](True))  # bool[]
        filled = Constant(weight=f32[1000,1000](0.5))  # f32[1000,1000]
        weightless = Variable(initial=bf16[3](...), name='v')  # bf16[3]
        empty = Constant(weight=f32[0,2]([]))  # f32[0,2]
        return listed, scalar, filled, weightless, empty
    """,
    "numbers that are not finite": """
        x = Constant(weight=f32[2]([-inf, nan]))  # f32[2]
        y = Pad(x, pads=(1, 0), constant_value=-inf)  # f32[3]
        return y
    """,
    "control edges and effects": """
        x = Input(type=f32[2])  # f32[2]
        a = Neg(x)  # f32[2]
        sent = Send(a, source=0, target=1)
        Send(x, source=0, target=2)
        y = Relu(x, after=[a, sent])  # f32[2]
        return y
    """,
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_a_text_prints_as_it_was_written(text):
    assert str(npulab.parse_graph(text)) == textwrap.dedent(text).strip()


def test_a_backward_pass_reads_back_with_the_same_ops():
    forward = npulab.parse_graph("""
        x = Input(type=f32[1,2,4])
        w = Input(type=f32[2,2,1])
        scale = Input(type=f32[2])
        c = Conv(x, w, strides=(2,))
        n = LayerNormalization(c, scale)
        y = Clip(n, min=-inf, max=6.0)
        return y
    """)
    y = forward.outputs["y"]
    grads = backpropagate(forward.nodes, {y: zeros(y.type)}, forward.inputs).gradients
    backward = replace(forward, outputs={source.name: grad for source, grad in grads.items()})
    assert "UnaryGrad(Constant_0, n, forward=Clip(min=-inf, max=6.0))" in str(backward)
    read_back = npulab.parse_graph(str(backward))
    assert [node.op for node in read_back.nodes if node.inputs] == [node.op for node in backward.nodes if node.inputs]


def test_any_names_become_distinct_identifiers():
    model = onnx_model("""g(float[2] "in/0") => (float[2] "7") {
        "in.0" = Neg("in/0")  lambda = Relu("in.0")  "7" = Add(lambda, "in/0")
    }""")
    assert str(OnnxSelection(OnnxSource(model)).graph({})).splitlines() == [
        "in_0_1 = Input(type=f32[2])  # f32[2]",
        "in_0 = Neg(in_0_1)  # f32[2]",
        "_lambda = Relu(in_0)  # f32[2]",
        "_7 = Add(_lambda, in_0_1)  # f32[2]",
        "return _7",
    ]


def test_a_list_serves_where_an_op_takes_a_tuple():
    graph = npulab.parse_graph("x = Input(type=f32[2,3])\ny = Transpose(x, perm=[1, 0])\nreturn y")
    assert graph.outputs["y"].op.perm == (1, 0)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("y = Relu(z)", "'z' is not defined"),
        ("y = Riddle(x)", "'Riddle' is not defined"),
        ("y = Relu(x, slope=1)", "unexpected keyword argument 'slope'"),
        ("y, z = Relu(x)", "it gives 1 output(s)"),
        ("y = Reshape(x, shape=(3,))", "cannot reshape [2] to [3]"),
        ("y = Input(type=f33[2])", "'f33' is not a dtype"),
        ("y = Constant(weight=u8[1]([300]))", "out of bounds"),
        ("y = Relu(x", "never closed"),
        ("import os", "expected a node or a return"),
        ("y = LeakyRelu(x, alpha=print('run'))", "malformed"),
    ],
)
def test_a_fault_is_reported_with_its_line(line, reason):
    with pytest.raises(npulab.InputError, match=f"line 2, `{re.escape(line)}`: .*{re.escape(reason)}"):
        npulab.parse_graph(f"x = Input(type=f32[2])\n{line}")
