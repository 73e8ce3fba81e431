"""Checks stop a run by name when they fail, wherever they lie. The slow suite has them as TensorFlow writes them."""

import numpy as np
import pytest

import npulab
from tests.support.graph_text import const, node, placeholder, shape

GOOD, BAD = np.float32([1, 4]), np.float32([1, -4])
X = placeholder(dims=(-1,))


def guard(x="x", kind="node"):
    """It holds if all of `x` is above 0."""
    port = ":output:0" if kind == "node_def" else ""
    nodes = (
        const("axis", "int_val: 0", dtype="INT32")
        + const("words", 'string_val: "keep it up"', dtype="STRING")
        + node("zero", "ZerosLike", x)
        + node("above", "Greater", x, f"zero{port}")
        + node("all", "All", f"above{port}", f"axis{port}")
        + node("guard", "Assert", f"all{port}", f"words{port}", x)
    )
    return nodes.replace("node {", f"{kind} {{")


def function(name, nodes, arguments=("a",), results=("a",)):
    taken = "".join(f'input_arg {{ name: "{each}" }} ' for each in arguments)
    given = "".join(f'output_arg {{ name: "r{at}" }} ' for at, _ in enumerate(results))
    returned = "".join(f'ret {{ key: "r{at}" value: "{each}" }} ' for at, each in enumerate(results))
    body = nodes.replace("node {", "node_def {")
    return f'function {{ signature {{ name: "{name}" {taken} {given} }} {body} {returned} }}'


def named(**functions):
    return {key: f'func {{ name: "{name}" }}' for key, name in functions.items()}


def count(name, value):
    return const(name, f"int_val: {value}", dtype="INT32")


LIBRARY = "library {{ {} }}".format(
    function("checking", guard("a", "node_def"))
    + function("only_checking", guard("a", "node_def"), results=())
    + function("same", "")
    + function("nothing", "", results=())
    + function("outer", node("inner", "PartitionedCall", "a", **named(f="only_checking")))
    + function("more", count("two", 2) + node("less", "Less", "i", "two:output:0"), ("i", "a"), ("less:z:0",))
    + function(
        "trip", guard("a", "node_def") + count("one", 1) + node("next", "Add", "i", "one"), ("i", "a"), ("next", "a")
    )
)
FIRST_IS = count("at", 0) + node("first", "Gather", "x", "at") + const("nought", "float_val: 0")
FIRST_IS += node("up", "Greater", "first", "nought") + node("down", "Less", "first", "nought")
CHECKED = {
    "edge": guard() + node("y", "Identity", "x", "^guard"),
    "group": guard()
    + node("g", "NoOp", "^guard")
    + node("p", "PrintV2", "words", "^g")
    + node("y", "Identity", "x", "^p"),
    "constant": guard()
    + node("one", "Identity", "c", "^guard")
    + const("c", "float_val: 1")
    + node("y", "Mul", "x", "one"),
    "function": node("y", "PartitionedCall", "x", **named(f="checking")) + LIBRARY,
    "inner function": node("y", "outer", "x") + LIBRARY,
    "branch": FIRST_IS + node("y", "If", "up", "x", **named(then_branch="checking", else_branch="same")) + LIBRARY,
    "branch with no result": FIRST_IS
    + node("if", "If", "down", "x", **named(then_branch="nothing", else_branch="only_checking"))
    + node("y", "Identity", "x", "^if")
    + LIBRARY,
    "switch": FIRST_IS
    + node("s", "Switch", "x", "up")
    + guard("s:1")
    + node("t", "Identity", "s:1", "^guard")
    + node("y", "Merge", "s", "t"),
    "loop": count("start", 0)
    + node("w", "While", "start", "x", **named(cond="more", body="trip"))
    + node("y", "Identity", "w:1")
    + LIBRARY,
    "numerics": node("root", "Sqrt", "x")
    + node("guard", "CheckNumerics", "root", message='s: "keep it up"')
    + node("y", "Identity", "x", "^guard"),
}


@pytest.mark.parametrize("options", [{}, {"input_shapes": "x:-1"}], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CHECKED)
def test_a_check_stops_the_run_by_name_only_if_it_fails(graph, name, options):
    path = graph(X, CHECKED[name])
    run = npulab.run(path, {"x": GOOD}, outputs="y", **options)
    assert (run.outputs["y"].tolist(), run.summary["violations"]) == (GOOD.tolist(), [])
    with pytest.raises(npulab.InputError, match=r"guard' \(Assert\): the assertion failed: .*keep it up"):
        npulab.run(path, {"x": BAD}, outputs="y", **options)


@pytest.mark.parametrize("name", ["branch", "switch"])
def test_a_check_on_the_side_that_is_not_taken_stops_nothing(graph, name):
    assert npulab.run(graph(X, CHECKED[name]), {"x": -GOOD}, outputs="y").outputs["y"].tolist() == [-1, -4]


def test_a_check_that_the_outputs_do_not_follow_is_not_run(graph):
    assert npulab.run(graph(X, guard(), node("y", "Neg", "x")), {"x": BAD}).outputs["y"].tolist() == [-1, 4]


@pytest.mark.parametrize("jitter", range(4))
def test_a_check_comes_before_the_lookup_that_it_guards(graph, jitter):
    lookup = node("ids", "Cast", "x", DstT="type: DT_INT32") + node("y", "Gather", "table", "ids", "^guard")
    with pytest.raises(npulab.InputError, match="'guard'"):
        npulab.run(graph(X, guard(), const("table", "float_val: [1, 2]", 2), lookup), {"x": BAD * 9}, jitter=jitter)


def test_a_stored_model_keeps_its_check_and_a_timing_only_run_assumes_nothing(graph, tmp_path):
    npulab.compile(graph(X, CHECKED["branch with no result"]), input_shapes="x:2").save(tmp_path / "m.npum")
    with pytest.raises(npulab.InputError, match="guard"):
        npulab.run(tmp_path / "m.npum", {"x": BAD})
    guarded = function("fail", const("no", "bool_val: false", dtype="BOOL") + node("stop", "Assert", "no"), results=())
    library = f"library {{ {guarded} {function('nothing', '', results=())} }}"
    branch = node("if", "If", "up", "x", **named(then_branch="nothing", else_branch="fail"))
    path = graph(X, FIRST_IS, branch, node("y", "Neg", "x", "^if"), library)
    assert npulab.run(path, input_shapes="x:2", timing_only=True).summary["violations"] == []
    with pytest.raises(npulab.InputError, match="stop"):
        npulab.run(path, {"x": -GOOD})


@pytest.mark.parametrize("given", ["x:3", "x:-1", "x:-2"])
def test_ensure_shape_holds_a_tensor_to_its_shape(graph, given):
    loose = node("x", "Placeholder", dtype="type: DT_FLOAT", shape="shape { unknown_rank: true }")
    path = graph(loose, node("y", "EnsureShape", "x", shape=f"shape {{ {shape(2)} }}"))
    assert npulab.run(path, {"x": GOOD}, input_shapes=given.replace("3", "2")).outputs["y"].tolist() == [1, 4]
    for wrong in [np.ones(3, np.float32), *[np.ones((2, 1), np.float32), np.float32(1)] * (given == "x:-2")]:
        with pytest.raises(npulab.InputError, match=r"node 'y\b.*'x' must have the shape \[2\]"):
            npulab.run(path, {"x": wrong}, input_shapes=given)
