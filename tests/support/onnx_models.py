"""Small ONNX models, and ONNX Runtime as their oracle."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

LIGHT_NETWORKS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
IR_VERSION = 10
"""Old enough for ONNX Runtime, which trails the onnx package."""


def onnx_model(text, opset=21, **weights):
    """A graph in ONNX's own text syntax. `weights` become its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "npulab": 1]>\n{text}')
    if all(node.domain != "npulab" for node in model.graph.node):
        del model.opset_import[1]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def of_x_and_z(nodes, outputs="float[2,3] y", **weights):
    return onnx_model(f"g (float[2,3] x, float[2,3] z) => ({outputs}) {{ {nodes} }}", **weights)


def with_weight_files(model, folder):
    """The path of the saved model. Each weight of at least 1 KiB lies beside it, in a file of the weight's name."""
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    return folder / "model.onnx"


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def runtime_outputs(model, inputs):
    """What ONNX Runtime gives for a model or its path, with its rewrites off so that it runs the nodes as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(inputs)), strict=True))


def assert_close(actual, expected, tolerance=1e-5):
    """The same names, shapes and dtypes, and values within `tolerance` of each tensor's largest."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        found, wanted = actual[name], np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(found, wanted, err_msg=name)
        else:
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * largest, err_msg=name)
