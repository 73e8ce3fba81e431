"""Results that take the place of an input, of a caller's buffer, or of nothing at all."""

import numpy as np
import pytest

import npulab
from npulab.simulator.program.tasks import Role
from tests.support.builds import data_tasks
from tests.support.placing import address, built, counting, outputs, region_of, written

CHAIN = """
    x = Input(type=f32[250])
    z = Input(type=f32[250])
    a = Add(x, x)
    b = Mul(a, z)
    c = Add(b, z)
    d = Mul(c, z)
    y = Neg(d)
    return y
"""
X, Z = counting(250), counting(250)[::-1]
Y = -(2 * X * Z + Z) * Z


def in_place(model):
    return [name for name, task in data_tasks(model).items() if task.in_place]


@pytest.mark.parametrize(
    ("memory", "policy", "overwriting", "size"),
    [
        ({}, "packed", "bcd", 1536),
        ({}, "blocks", "bcd", 1536),
        ({}, "unshared", "", 4 * 1536),
        ({"in_place": False}, "packed", "", 2 * 1536),
        ({"nodes": {"c": {"in_place": False}}}, "packed", "bd", 2 * 1536),
        ({"nodes": {"Mul": {"in_place": False}}}, "packed", "c", 2 * 1536),
        ({"nodes": {"a": {"shared": False}}}, "packed", "cd", 2 * 1536),
    ],
)
def test_elementwise_kernels_overwrite_what_only_they_read(memory, policy, overwriting, size):
    model = built(CHAIN, memory, policy)
    assert (in_place(model), model.memory["activations"]) == (list(overwriting), size)
    np.testing.assert_array_equal(outputs(model, x=X, z=Z)["y"], Y)


@pytest.mark.parametrize(
    ("lines", "overwrites"),
    [
        pytest.param("b = Mul(a, a)", True, id="read twice"),
        pytest.param("v = Reshape(a, shape=(64,))\nb = Abs(v)", True, id="through a view"),
        pytest.param("b = Cast(a, to=i32)", True, id="another dtype of its size"),
        pytest.param("b = Cast(a, to=f16)", False, id="a narrower dtype"),
        pytest.param("b = Transpose(a)", False, id="not elementwise"),
        pytest.param("t = Transpose(a)\nb = Abs(a, after=t)", False, id="another reader"),
        pytest.param("b = Abs(x)", False, id="an input"),
        pytest.param("v = Variable(initial=f32[8,8](1), name='v')\nb = Abs(v)", False, id="a variable"),
        pytest.param("r = ReduceSum(a, axes=(0,))\nb = Add(r, x)", False, id="broadcast"),
        pytest.param("p, q = Split(a, num_outputs=2)\nb = Add(p, q)", False, id="slices"),
    ],
)
def test_which_inputs_may_be_overwritten(lines, overwrites):
    model = built(f"x = Input(type=f32[8,8])\na = Neg(x)\n{lines}\ny = ReduceSum(b)\nreturn y")
    assert in_place(model) == ["b"] * overwrites


def test_a_model_output_is_not_overwritten():
    model = built(CHAIN.replace("return y", "return y, b"))
    assert in_place(model) == ["d"]
    np.testing.assert_array_equal(outputs(model, x=X, z=Z)["b"], 2 * X * Z)


@pytest.mark.parametrize(
    ("memory", "lodged", "size"),
    [
        ({"reuse_inputs": ["x"]}, {Role.INPUTS: "abcd"}, 0),
        ({"reuse_outputs": ["y"]}, {Role.OUTPUTS: "abcd"}, 0),
        ({"reuse_inputs": ["x"], "in_place": False}, {Role.INPUTS: "bd"}, 1536),
        ({"reuse_outputs": ["y"], "in_place": False}, {Role.OUTPUTS: "ac"}, 1536),
        (
            {"reuse_inputs": ["x"], "reuse_outputs": ["*"], "in_place": False},
            {Role.INPUTS: "bd", Role.OUTPUTS: "ac"},
            0,
        ),
    ],
)
def test_the_callers_buffers_hold_intermediates_if_it_offers_them(memory, lodged, size):
    model = built(CHAIN, memory)
    for role in (Role.INPUTS, Role.OUTPUTS):
        found = [name for name in "abcd" if region_of(model, written(model, name)).role is role]
        assert found == list(lodged.get(role, ""))
    unlisted = address(data_tasks(model)["b"].reads[1])
    assert unlisted not in [address(written(model, name)) for name in "abcdy"]
    assert model.memory["activations"] == size
    np.testing.assert_array_equal(outputs(model, x=X, z=Z)["y"], Y)


def test_an_intermediate_must_fit_the_real_size_of_the_buffer_and_not_just_its_block():
    text = "x = Input(type=f32[2])\na = Tile(x, repeats=(2,))\nb = Tile(a, repeats=(2,))\ny = ReduceSum(b)\nreturn y"
    model = built(text, {"reuse_inputs": ["x"], "reuse_outputs": ["y"]})
    assert {region_of(model, written(model, name)).role for name in "ab"} == {Role.ACTIVATIONS}


def test_an_input_is_not_reused_while_a_reader_on_another_branch_may_be_pending():
    text = "x = Input(type=f32[8,8])\nside = Transpose(x)\na = Neg(x)\nb = Transpose(a)\ny = Add(b, side)\nreturn y"
    model = built(text, {"reuse_inputs": ["x"]})
    assert region_of(model, written(model, "b")).role is Role.ACTIVATIONS


@pytest.mark.parametrize(
    ("line", "memory", "tensor"),
    [
        ("a = Transpose(x)", {"nodes": {"a": {"shared": False}}}, "a"),
        ("a = Transpose(x)", {"nodes": {"Transpose": {"shared": False}}}, "a"),
        ("a = GetNext(x)", {}, "a"),
        ("a, mask = Dropout(x)", {}, "mask"),
    ],
)
def test_some_tensors_never_share_their_bytes(line, memory, tensor):
    rest = "b = Softmax(a)\nc = Softmax(b)\nd = Softmax(c)\ny = Softmax(d)\nreturn y"
    model = built(f"x = Input(type=f32[8,8])\n{line}\n{rest}", memory)
    writes = [write for task in data_tasks(model).values() for write in task.writes]
    (own,) = (address(write) for write in writes if write.tensor == tensor)
    assert [write.tensor for write in writes if address(write) == own] == [tensor]
    assert model.memory["activations"] == model.memory["activations_bound"] == 3 * 512


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        ({"reuse_inputs": ["y"]}, "memory.reuse_inputs names 'y', which matches nothing"),
        ({"nodes": {"nobody": {"fixed": True}}}, "memory.nodes names 'nobody', which matches nothing"),
        ({"nodes": {"a": {"workspaces": [0]}}}, "greater than 0"),
        ({"nodes": {"a": {"appended_workspaces": [-1]}}}, "greater than 0"),
        ({"nodes": {"a": {"input_pool": "l2"}}}, "'hbm', 'p2p', 'host' or 'svm'"),
        ({"clears": "never"}, "'gathered' or 'separate'"),
    ],
)
def test_a_wrong_directive_is_refused(memory, message):
    with pytest.raises(npulab.InputError, match=message):
        built(CHAIN, memory)
