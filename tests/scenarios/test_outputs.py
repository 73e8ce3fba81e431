"""Outputs and aliases."""

import numpy as np
import pytest

from npulab.simulator.program.tasks import Role
from tests.support.builds import data_tasks, op_types
from tests.support.onnx_models import of_x_and_z, onnx_model
from tests.support.proofs import OPTIMISED


def written_roles(model):
    return [model.program.regions[task.writes[0].region].role for task in data_tasks(model).values()]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [("", "float[2,3] x"), ("y = Identity(x)", "float[2,3] x, float[2,3] y"), ("", "float[2,3] z, float[2,3] x")],
    ids=["once", "twice", "inputs only"],
)
def test_an_input_that_goes_straight_out_is_copied_there(proven, nodes, outputs):
    model = proven(of_x_and_z(nodes, outputs)).model
    assert op_types(model) == ["Copy"] * len(model.outputs)


@pytest.mark.parametrize(
    "nodes",
    ["y = Add(x, z) again = Identity(y)", "a = Add(x, z) y = Unsqueeze(a, first) again = Identity(y)"],
    ids=["Add", "Unsqueeze"],
)
def test_one_result_on_two_outputs_is_written_in_place_once_and_copied_once(proven, nodes):
    model = proven(of_x_and_z(nodes, "float[] y, float[] again", first=[0])).model
    assert (op_types(model), written_roles(model)) == (["Add", "Copy"], [Role.OUTPUTS] * 2)


def test_an_assigned_variable_is_copied_to_both_outputs(proven):
    nodes = "v = npulab.Variable<initial=float[2,3] {0, 0, 0, 0, 0, 0}>() y = npulab.Assign(v, x) again = Identity(y)"
    model = proven(of_x_and_z(nodes, "float[2,3] y, float[2,3] again"), lambda x, z: {"y": x, "again": x}).model
    assert written_roles(model) == [Role.VARIABLE, Role.OUTPUTS, Role.OUTPUTS]


def test_a_result_and_its_view_come_out_as_the_same_bytes_in_two_shapes(proven):
    proof = proven(of_x_and_z("y = Add(x, z) u = Unsqueeze(y, first)", "float[2,3] y, float[1,2,3] u", first=[0]))
    y, u = proof.runs[0].outputs.values()
    assert (y.shape, u.shape, y.tobytes()) == ((2, 3), (1, 2, 3), u.tobytes())
    assert op_types(proof.model) == ["Add", "Copy"]


@pytest.mark.parametrize("options", [{}, OPTIMISED])
@pytest.mark.parametrize(
    ("update", "places", "states"),
    [
        ("Assign(held, whole)", [0, 0], [[1, 2, 1, 2], [3, 4, 3, 4]]),
        ("AssignSlice(held, x, at)", [1, 2], [[9, 1, 2, 9], [9, 1, 3, 4]]),
        ("AssignWindow(held, x, at)", [1, 7], [[9, 1, 2, 9], [4, 1, 2, 3]]),
    ],
)
def test_an_update_changes_the_callers_buffer_and_later_readers_see_it(proven, update, places, states, options):
    source = onnx_model(f"""g (float[2] x, int64[1] at, float[4] held) => (float[4] before, float[4] after) {{
        whole = Concat<axis=0>(x, x)
        new = npulab.{update}
        before = Neg(held)
        after = Neg(new)
    }}""")
    expected = iter(np.float32(states))
    proof = proven(
        source,
        lambda held, **_: {"before": -held, "after": -next(expected)},
        inputs=[{"x": x, "at": [at]} for x, at in zip(np.float32([[1, 2], [3, 4]]), places, strict=True)],
        buffers={"held": np.full(4, 9, np.float32)},
        **options,
    )
    assert proof.buffers["held"].tolist() == states[-1]
    assert "Copy" not in op_types(proof.model)


def test_offered_buffers_hold_the_intermediates_and_other_inputs_are_untouched(proven):
    source = of_x_and_z("a = Add(x, z) b = Mul(a, z) c = Add(b, z) y = Mul(c, z)")
    plain = proven(source).model
    proof = proven(source, directives={"memory": {"reuse_inputs": ["x"], "reuse_outputs": ["y"]}})
    z = proof.model.inputs[1].operand
    (place,) = {
        (read.region, read.offset)
        for task in data_tasks(proof.model).values()
        for read in task.reads
        if read.tensor == z.tensor
    }
    assert proof.model.memory["activations"] == 0 < plain.memory["activations"]
    assert place not in [(task.writes[0].region, task.writes[0].offset) for task in data_tasks(proof.model).values()]
