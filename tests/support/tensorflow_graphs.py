"""Graphs built and run by TensorFlow itself, for the slow suite."""

import numpy as np
import pytest

import npulab

tf = pytest.importorskip("tensorflow")
v1, raw = tf.compat.v1, tf.raw_ops


def floats(*shape):
    return np.random.default_rng([1, *shape]).standard_normal(shape).astype(np.float32)


def integers(*shape, low=0, high=4, dtype=np.int32):
    return np.random.default_rng([2, *shape]).integers(low, high, shape).astype(dtype)


def saved(graph_def, folder):
    (path := folder / "graph.pb").write_bytes(graph_def.SerializeToString())
    return path


def recorded(build, arrays, folder, dims=lambda shape: shape):
    """The file, the inputs, and what TensorFlow gives. `dims` makes a placeholder's shape of an array's."""
    with tf.Graph().as_default() as graph:
        given = [v1.placeholder(x.dtype, dims(x.shape), f"x{at}") for at, x in enumerate(arrays)]
        names = [tf.identity(y, f"y{at}").name for at, y in enumerate(tf.nest.flatten(build(*given)))]
    inputs = {x.name: array for x, array in zip(given, arrays, strict=True)}
    with v1.Session(graph=graph) as session:
        return saved(graph.as_graph_def(), folder), inputs, dict(zip(names, session.run(names, inputs), strict=True))


def assert_matches(path, inputs, expected, **options):
    run = npulab.run(path, inputs, outputs=list(expected), **options)
    assert run.summary["violations"] == []
    for name, values in expected.items():
        np.testing.assert_allclose(run.outputs[name], values, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)
    return run


def frozen(function, *specs, lower=False):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    concrete = tf.function(function).get_concrete_function(*specs)
    return convert_variables_to_constants_v2(concrete, lower_control_flow=lower)
