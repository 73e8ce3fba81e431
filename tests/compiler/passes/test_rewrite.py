"""The driver behind the rules: fixed points, names, control edges and types."""

import pytest

import npulab
from npulab.compiler.graph import Value
from npulab.compiler.ops.activations import Abs, Neg, Relu
from npulab.compiler.ops.reduction import ReduceSum
from npulab.compiler.passes.rewrite import rewrite
from npulab.compiler.passes.simplify import simplify
from tests.support.graphs import code


def cancel_negations(value):
    match value:
        case Value(Neg(), [Value(Neg(), [x])]):
            return x


def drop_sign_under_abs(value):
    match value:
        case Value(Abs(), [Value(Neg(), [x])]):
            return Abs()(x)


def drop_abs_of_relu(value):
    match value:
        case Value(Abs(), [Value(Relu()) as positive]):
            return positive


def test_rules_apply_to_each_others_results_until_none_matches():
    graph = npulab.parse_graph("""
        x = Input(type=f32[2])
        r = Relu(x)
        a = Neg(r)
        b = Neg(a)
        c = Neg(b)
        y = Abs(c)
        return y
    """)
    result = rewrite(drop_abs_of_relu, cancel_negations, drop_sign_under_abs)(graph)
    assert code(result) == ["x = Input(type=f32[2])", "r = Relu(x)", "return r"]
    assert list(result.outputs) == ["y"]


def test_a_replacement_takes_the_names_of_what_it_replaces():
    graph = npulab.parse_graph("x = Input(type=f32[2])\nn = Neg(x)\ny = Abs(n)\nreturn y")
    y = rewrite(drop_sign_under_abs)(graph).outputs["y"]
    assert (y.name, y.node.name, y.node.origin.nodes, y.inputs[0].name) == ("y", "y", ("y",), "x")


def test_a_rule_that_changes_a_type_is_caught():
    graph = npulab.parse_graph("x = Input(type=f32[2])\ny = Neg(x)\nreturn y")
    with pytest.raises(AssertionError, match=r"turned f32\[2\] into f32\[1\]"):
        rewrite(lambda value: ReduceSum()(*value.inputs) if value.op == Neg() else None)(graph)


def test_a_control_edge_from_a_dropped_node_moves_to_its_replacement():
    graph = npulab.parse_graph("""
        x = Input(type=f32[2])
        first = Exp(x)
        alias = Identity(first)
        y = Neg(x, after=[alias])
        return y
    """)
    assert code(simplify(graph))[1:] == ["first = Exp(x)", "y = Neg(x, after=[first])", "return y"]


@pytest.mark.parametrize(
    "waiting",
    [
        "w = Identity(x, after=[first])\ny = Neg(w)",
        "w = Transpose(x, after=[first])\ny = Transpose(w)",
        "w = Constant(weight=f32[1]([1.0]), after=[first])\ny = Add(x, w)",
    ],
    ids=["an identity", "a transpose", "a constant"],
)
def test_a_node_under_a_control_edge_stays(waiting):
    text = f"x = Input(type=f32[2,3])\nfirst = Exp(x)\n{waiting}\nreturn y"
    assert code(simplify(npulab.parse_graph(text))) == code(text)


def test_an_effect_stays_although_its_input_is_constant_and_its_result_unread():
    text = """
        w = Constant(weight=f32[1]([1.0]))
        total = AllReduce(w, groups=((0, 1),))
        return
    """
    assert code(simplify(npulab.parse_graph(text))) == code(text)
