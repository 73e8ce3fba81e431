"""Assertions as TensorFlow writes them: a run stops where TensorFlow's does, and nowhere else."""

import numpy as np
import pytest

import npulab
from tests.support.tensorflow_graphs import assert_matches, floats, frozen, recorded, saved, tf, v1

pytestmark = pytest.mark.slow

GOOD = np.abs(floats(3, 4)) + 0.5
BAD = GOOD * np.float32([1, 1, -1, 1])


def positive(x):
    return tf.debugging.assert_positive(x, message="keep it up", name="guard")


def after(checks, make):
    with tf.control_dependencies(checks if isinstance(checks, list) else [checks]):
        return make()


def checked(x):
    return after(positive(x), lambda: x * 2)


def loop(x, body, condition=lambda i, y: i < 3):
    return tf.while_loop(condition, lambda i, y: (i + 1, body(i, y)), (0, x))[1]


def unneeded(x):
    positive(x)
    return x + 1


CHECKED = {
    "edge": checked,
    "raw": lambda x: after(tf.raw_ops.Assert(condition=tf.reduce_all(x > 0), data=[x], name="guard"), lambda: x + 1),
    "group": lambda x: after(tf.group(tf.group(positive(x)), tf.print("", end="")), lambda: x + 1),
    "on a constant": lambda x: x + after(positive(x), lambda: tf.constant(1.0)),
    "on a shape": lambda x: tf.reshape(x, after(positive(x), lambda: tf.shape(x))),
    "through a value": lambda x: after(tf.math.lgamma(checked(x)), lambda: x + 1),
    "formatted": lambda x: after(tf.Assert(tf.reduce_all(x > 0), [tf.as_string(x[0, 0])], name="guard"), lambda: -x),
    "numerics": lambda x: tf.debugging.check_numerics(tf.sqrt(x), "no root", name="guard"),
    "numerics aside": lambda x: after(tf.debugging.check_numerics(tf.sqrt(x), "", name="guard"), lambda: -x),
    "shape": lambda x: tf.ensure_shape(tf.boolean_mask(x[0], x[0] > 0), [4], name="guard"),
    "before a branch": lambda x: after(positive(x), lambda: tf.cond(x[0, 0] > 0, lambda: x + 1, lambda: x - 1)),
    "before a loop": lambda x: after(positive(x), lambda: loop(x, lambda i, y: y + 1)),
    "in a branch": lambda x: tf.cond(x[0, 0] > 0, lambda: checked(x), lambda: checked(-x)),
    "in a case": lambda x: tf.switch_case(tf.cast(x[0, 0] > 0, tf.int32), [lambda: checked(-x), lambda: checked(x)]),
    "in a body": lambda x: loop(x, lambda i, y: checked(y)),
    "on the last trip": lambda x: loop(x, lambda i, y: after(positive(y + tf.where(i < 2, 9.0, 0.0)), lambda: y * 2)),
    "in a condition": lambda x: loop(x, lambda i, y: y * 2, lambda i, y: after(positive(y), lambda: i < 3)),
    "in a branch in a body": lambda x: loop(x, lambda i, y: tf.cond(i > 1, lambda: checked(y), lambda: y)),
    "in a loop that is only followed": lambda x: after(loop(x, lambda i, y: checked(y)), lambda: -x),
    "in a function": lambda x: tf.function(unneeded)(x),
    "in a function with no result": lambda x: after(
        tf.function(lambda y: (positive(y), y)[1])(x).op, lambda: tf.identity(x)
    ),
    "before a lookup": lambda x: after(positive(x), lambda: tf.gather(x, tf.where(x[0] > 0, 0, 99))),
}
UNCHECKED = {
    "unneeded": unneeded,
    "other side": lambda x: tf.cond(x[0, 2] > 0, lambda: checked(x), lambda: x),
    "no trips": lambda x: loop(x, lambda i, y: checked(y), lambda i, y: y[0, 2] > 9),
    "constant in the other side": lambda x: tf.cond(
        x[0, 0] > 0, lambda: x, lambda: after(tf.raw_ops.Assert(condition=False, data=["no"]), lambda: -x)
    ),
}


@pytest.fixture(params=["functional", "frames"])
def _either_form(request):
    (v1.disable_control_flow_v2 if request.param == "frames" else v1.enable_control_flow_v2)()
    yield
    v1.enable_control_flow_v2()


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("options", [{}, {"input_shapes": "x0:-1,-1"}], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CHECKED)
def test_a_check_stops_a_run_by_name_only_if_it_fails(name, options, tmp_path):
    with pytest.raises(tf.errors.InvalidArgumentError):
        recorded(CHECKED[name], [BAD], tmp_path, lambda _: [None, None])
    path, inputs, expected = recorded(CHECKED[name], [GOOD], tmp_path, lambda _: [None, None])
    assert_matches(path, inputs, expected, fallback=False, **options)
    with pytest.raises(npulab.InputError, match=r"guard.*the assertion failed"):
        npulab.run(path, {"x0": BAD}, outputs=list(expected), **options)


@pytest.mark.usefixtures("_either_form")
@pytest.mark.parametrize("name", UNCHECKED)
def test_a_check_that_tensorflow_does_not_reach_stops_nothing(name, tmp_path):
    assert_matches(*recorded(UNCHECKED[name], [BAD], tmp_path))


@pytest.mark.parametrize("lower", [False, True])
def test_a_frozen_function_keeps_its_assertion_with_its_words_and_can_be_timed(lower, tmp_path):
    path = saved(frozen(unneeded, tf.TensorSpec([3, 4], name="x"), lower=lower).graph.as_graph_def(), tmp_path)
    assert npulab.run(path, timing_only=True).summary["violations"] == []
    np.testing.assert_array_equal(npulab.run(path, {"x": GOOD}).outputs["Identity"], GOOD + 1)
    with pytest.raises(npulab.InputError, match="the assertion failed: keep it up"):
        npulab.run(path, {"x": BAD})


@pytest.mark.parametrize("values", [GOOD, BAD], ids=["good", "bad"])
def test_an_input_pipeline_keeps_its_assertions(values, tmp_path):
    def first_row():
        return tf.identity(
            next(iter(tf.data.Dataset.from_tensor_slices(checked(tf.sin(tf.constant(values) / 9))))), "y"
        )

    path = saved(tf.function(first_row).get_concrete_function().graph.as_graph_def(), tmp_path)
    if values is GOOD:
        assert_matches(path, None, {"y": np.sin(GOOD[0] / 9) * 2}, allow_tensorflow=True)
    else:
        with pytest.raises(npulab.InputError, match="keep it up"):
            npulab.run(path, outputs="y", allow_tensorflow=True)
