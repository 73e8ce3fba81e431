import numpy as np
import pytest

import npulab
from npulab.compiler.passes.simplify import simplify
from tests.support.graphs import code, evaluate
from tests.support.onnx_models import assert_close, floats

INPUT = "x = Input(type=f32[2,1,3])"


def graph_of(*lines):
    return npulab.parse_graph("\n".join([INPUT, *lines, "return y"]))


def assert_simplifies(before, after):
    graph, inputs = graph_of(*before), {"x": floats(2, 1, 3)}
    assert code(simplify(graph)) == [INPUT, *after]
    assert_close(evaluate(simplify(graph), inputs), evaluate(graph, inputs), tolerance=0)


@pytest.mark.parametrize(
    "call",
    [
        "Identity(x)",
        "Reshape(x, shape=(0,0,-1))",
        "Cast(x, to=f32)",
        "Expand(x, shape=(1,3))",
        "Tile(x, repeats=(1,1,1))",
        "Concat(x, axis=0)",
        "Pad(x, pads=(0,0), axes=(1,))",
        "Transpose(x, perm=(0,1,2))",
    ],
)
def test_an_op_that_changes_nothing_is_dropped(call):
    assert_simplifies([f"y = {call}"], ["return x"])


@pytest.mark.parametrize(
    "lines",
    [
        ["y = Pad(x, pads=(1, -1), axes=(2,))"],
        ["y = Slice(x, starts=(-1,), ends=(-9,), steps=(-1,))"],
        ["half = Cast(x, to=f16)", "y = Cast(half, to=f32)"],
        ["y = Transpose(x)"],
        ["y = RandomNormal(shape=(2,))"],
        ["v = Variable(initial=f32[1]([1.0]), name='v')", "y = Neg(v)"],
    ],
    ids=["a shift", "a reversal", "a rounding", "a real transpose", "a draw", "a variable"],
)
def test_an_op_that_only_seems_idle_or_constant_stays(lines):
    assert code(simplify(graph_of(*lines))) == [INPUT, *lines, "return y"]


def test_opposite_transposes_cancel():
    assert_simplifies(["t = Transpose(x, perm=(1,2,0))", "y = Transpose(t, perm=(2,0,1))"], ["return x"])


def test_two_transposes_become_one():
    assert_simplifies(
        ["t = Transpose(x)", "y = Transpose(t, perm=(1,0,2))"], ["y = Transpose(x, perm=(1, 2, 0))", "return y"]
    )


def test_a_transpose_of_axes_of_size_one_is_a_view():
    assert_simplifies(["y = Transpose(x, perm=(1,0,2))"], ["y = Reshape(x, shape=(1, 2, 3))", "return y"])


def test_an_empty_result_needs_none_of_its_producers():
    assert_simplifies(
        ["e = Exp(x)", "y = Slice(e, starts=(0,), ends=(0,))"], ["y = Constant(weight=f32[0,1,3]([]))", "return y"]
    )


def test_a_shape_is_a_constant_and_needs_none_of_its_producers():
    assert_simplifies(["e = Exp(x)", "y = Shape(e)"], ["y = Constant(weight=i64[3]([2, 1, 3]))", "return y"])


def test_ops_on_constants_become_one_lazy_constant():
    before = ["w = Constant(weight=f32[2]([4, 9]))", "roots = Sqrt(w)", "a, b = Split(roots, num_outputs=2)"]
    graph = simplify(graph_of(*before, "y = Add(x, b)"))
    assert code(graph) == [INPUT, "b = Constant(weight=f32[1](...))", "y = Add(x, b)", "return y"]
    np.testing.assert_array_equal(graph.outputs["y"].inputs[1].weight.load(), [3])
