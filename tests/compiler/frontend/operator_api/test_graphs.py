"""Graphs collected from operators, and what they compute."""

import re

import numpy as np
import pytest

import npulab
from npulab import ops
from tests.support.builds import data_tasks
from tests.support.graphs import code
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs


def example(add="add", relu="r"):
    a, c = ops.Input("a", (2,)), ops.Constant([1.0, -5.0], name="c")
    ops.Input("z", (2,))
    return a, ops.Relu(ops.Add(a, c, name=add), name=relu)


def test_a_graph_is_what_is_wired_to_its_inputs_followers_first():
    a, _ = example()
    graph = ops.graph([a])
    assert list(graph.operators) == ["a", "add", "r", "c"]
    assert code(graph)[2:] == ["add = Add(a, c)", "r = Relu(add)", "return r"]
    assert npulab.run(graph, {"a": [1.0, 2.0]}).outputs["r"].tolist() == [2, 0]


def test_an_entry_that_reads_something_is_skipped_with_a_warning_and_one_must_remain():
    a, r = example()
    with pytest.warns(UserWarning, match=r"'r' \(Relu\) is not an input"):
        assert [value.name for value in ops.graph([r, a]).inputs] == ["a"]
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(npulab.InputError, match="needs an Input"):
        ops.graph([r])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.graph([example("n", "n")[0]]), "two operators are called 'n'"),
        (lambda: ops.graph([]), "a graph needs an Input"),
        (lambda: ops.graph(["a"]), "a graph's inputs must be operators, got 'a'"),
        (lambda: ops.graph(example()[0], ["r"]), "a graph's outputs must be operators or their outputs, got 'r'"),
        (lambda: ops.graph(example()[0], []), "the graph has no outputs"),
        (lambda: ops.graph(x := ops.Input("x", (2,)), ops.Split(x, [1, 1], name="s")), "'s' has 2 outputs"),
        (
            lambda: ops.graph(x := ops.Input("x", (2,)), ops.Operator("Add", name="add").connect("A", x)),
            "'add' (Add): its input 'B' is not connected",
        ),
        (
            lambda: ops.graph(x := ops.Input("x", (2,)), ops.Operator("Cast", name="cast").connect(0, x)),
            "'cast' (Cast): its attribute 'to' is not set",
        ),
    ],
)
def test_a_graph_that_cannot_be_built_says_why(build, message):
    with pytest.raises(npulab.InputError, match=re.escape(message)):
        build()


def test_inputs_keep_their_listed_order_and_unlisted_ones_follow():
    a, b, c, unused = (ops.Input(name, (1,)) for name in ("a", "b", "c", "unused"))
    ops.Sum(a, b, c, name="y")
    graph = ops.graph([c, unused, a])
    assert ([value.name for value in graph.inputs], list(graph.outputs)) == (["c", "unused", "a", "b"], ["y"])


def test_outputs_go_by_their_operators_names_unless_they_are_given_others():
    x = ops.Input("x", (4,))
    halves, neg = ops.Split(x, num_outputs=2, name="halves"), ops.Neg(x, name="neg")
    assert list(ops.graph(x).outputs) == ["halves:0", "halves:1", "neg"]
    assert list(ops.graph(x, [neg, halves[1], x, x]).outputs) == ["neg", "halves:1", "x", "x_1"]
    outputs = npulab.run(ops.graph(x, {"top": halves[1], "same": x}), {"x": [1.0, 2.0, 3.0, 4.0]}).outputs
    assert {name: array.tolist() for name, array in outputs.items()} == {"top": [3, 4], "same": [1, 2, 3, 4]}


def test_the_graph_does_not_depend_on_the_order_of_wiring_or_on_what_was_asked_meanwhile():
    def build(backwards):
        x, first, second = ops.Input("x", (2,)), ops.Operator("Relu", "first"), ops.Operator("Neg", "second")
        for operator in [second, first] if backwards else [first, second]:
            operator.connect("X", x).verify()
        return str(ops.graph([x]))

    assert build(True) == build(False)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_long_chain_meets_no_recursion_limit(backwards):
    chain = [ops.Input("x", (2,)), *(ops.Operator("Neg") for _ in range(3000))]
    for index in sorted(range(1, len(chain)), reverse=backwards):
        chain[index].connect("X", chain[index - 1])
    assert chain[-1].type.shape == (2,)
    assert len(ops.graph(chain[0]).nodes) == len(chain)


def test_a_network_built_from_operators_gives_what_onnx_runtime_gives():
    weights = {"w": floats(4, 3, 3, 3), "b": floats(4), "v": floats(5, 36), "g": floats(5)}
    reference = onnx_model(
        """g (float[2,3,6,6] x) => (float[2,5] y) {
            c = Conv<pads=[1,1,1,1]>(x, w, b)
            k = Clip(c, , top)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(k)
            f = Flatten(p)
            m = Gemm<transB=1>(f, v)
            n = LayerNormalization(m, g)
            y = Softmax(n)
        }""",
        top=np.float32(6),
        **weights,
    )
    x = ops.Input("x", (2, 3, 6, 6))
    clipped = ops.Clip(ops.Conv(x, weights["w"], B=weights["b"], pads=[1] * 4), max=6.0)
    flat = ops.Flatten(ops.MaxPool(clipped, kernel_shape=(2, 2), strides=(2, 2)))
    ops.Softmax(ops.LayerNormalization(ops.Gemm(flat, weights["v"], transB=True), weights["g"]), name="y")
    inputs = {"x": floats(2, 3, 6, 6)}
    assert_close(npulab.run(ops.graph([x]), inputs).outputs, runtime_outputs(reference, inputs))


@pytest.mark.parametrize(("training_mode", "values"), [(True, {0, 2}), (False, {1})])
def test_dropout_drops_only_in_training_mode(training_mode, values):
    x = ops.Input("x", (64,))
    graph = ops.graph([x], ops.Dropout(x, 0.5, training_mode, name="y"))
    assert set(npulab.run(graph, {"x": np.ones(64, np.float32)}).outputs["y"]) == values


def test_training_updates_the_constants_that_have_names():
    x = ops.Input("x", (1, 1))
    ops.Mul(ops.MatMul(x, ops.Constant([[2.0]], name="w")), ops.Constant([[3.0]]))
    run = npulab.train(ops.graph([x]), {"x": [[1.0]], "target": [[0.0]]}, lr=0.01)
    assert list(run.weights) == ["w"]
    np.testing.assert_allclose(run.weights["w"], [[2 - 0.01 * 2 * 6 * 3]], rtol=1e-6)


def test_an_assignment_runs_although_nothing_reads_it():
    count = ops.Variable("count", [0.0])
    following = ops.Add(count, 1, name="following")
    ops.Assign(count, following)
    assert npulab.run(ops.graph([count], following), steps=3).outputs["following"].tolist() == [3]


def test_the_same_control_input_twice_is_one_edge():
    x = ops.Input("x", (2,))
    first = ops.Relu(x, name="first")
    ops.Neg(x, name="second", after=[first, first]).after(first)
    assert "second = Neg(x, after=[first])" in code(ops.graph([x]))


def through_a_noop(slow, z):
    return ops.Add(z, z, name="fast", after=ops.NoOp(after=[ops.NoOp().after(slow)]))


def through_a_constant(slow, z):
    return ops.Add(z, ops.Constant([1.0, 2.0], after=[slow]), name="fast")


def through_a_constant_that_steers(slow, z):
    return ops.Mul(ops.Reshape(z, ops.Constant([2], after=[slow])), 2, name="fast")


def through_a_call(slow, z):
    return ops.Mul(ops.Call(z, body=lambda same: same, after=[slow]), 2, name="fast")


@pytest.mark.parametrize("order", [through_a_noop, through_a_constant, through_a_constant_that_steers, through_a_call])
def test_a_control_edge_holds_its_order_with_no_task_of_its_own(order):
    x, z = ops.Input("x", (512, 512)), ops.Input("z", (2,))
    slow = ops.Operator("MatMul", name="slow")
    fast = order(slow, z)
    slow.connect("A", x).connect("B", x)
    model = npulab.compile(ops.graph([z, x], [fast, slow]), disable_passes="layouts")
    assert sorted(data_tasks(model)) == ["fast", "slow"]
    run = npulab.run(model, {"x": floats(512, 512), "z": [1.0, 2.0]})
    rows = {row["name"]: row for row in run.tasks.to_pylist() if row["kind"] == "kernel"}
    assert rows["slow"]["end_ns"] <= rows["fast"]["start_ns"]
    assert run.outputs["fast"].tolist() == [2, 4]


def test_what_a_noop_waits_for_runs_even_if_no_output_needs_it():
    x = ops.Input("x", (2,))
    ops.NoOp(after=[ops.Neg(x, name="waited")])
    ops.Tanh(x, name="dead")
    assert sorted(data_tasks(npulab.compile(ops.graph([x], ops.Relu(x, name="y"))))) == ["waited", "y"]


def test_the_text_form_has_noops_too():
    graph = npulab.parse_graph(
        "x = Input(type=f32[2])\na = Neg(x)\nn = NoOp(after=[a])\ny = Relu(x, after=[n])\nreturn y"
    )
    assert code(graph)[1:] == ["a = Neg(x)", "y = Relu(x, after=[a])", "return y"]
