"""Nodes that no kernel of ours covers run on the CPU engine, and are named."""

import numpy as np
import pytest
from onnx import TensorProto

import npulab
from tests.support.nodes import Case
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

X = floats(3, 4)
STATISTICS = [np.abs(floats(4, seed=seed)) for seed in range(4)]


def classical(op_type, x, **attributes):
    model = Case(op_type, x, domain="ai.onnx.ml", **attributes).model(21)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize(
    "case",
    [
        Case("Det", floats(2, 3, 3)),
        Case("DFT", floats(1, 4, 2)),
        Case("GlobalLpPool", floats(1, 2, 3, 4)),
        Case("BatchNormalization", X, *STATISTICS, training_mode=1, outputs=3),
    ],
    ids=str,
)
def test_a_node_without_a_kernel_runs_on_the_cpu_and_is_counted(case):
    run = case.run(21)
    assert_close(run.outputs, runtime_outputs(case.model(21), case.feeds))
    assert run.summary["fallback"] == {case.op_type: 1}
    assert [task["engine"] for task in run.tasks.to_pylist() if task["kind"] == "kernel"] == ["cpu"]


def test_a_cast_to_an_8_bit_float_saturates():
    outputs = Case("Cast", np.float32([1e6, -1e6]), to=TensorProto.FLOAT8E4M3FN).run().outputs
    assert outputs["y0"].tolist() == [448, -448]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("Range", 1, 9, 3), [1, 4, 7]),
        (Case("Range", [1], [9], [3]), [1, 4, 7]),
        (Case("NonZero", [0, 5, 0, 2]), [[1, 3]]),
    ],
    ids=str,
)
def test_a_node_on_constants_is_folded_and_needs_no_fallback(case, expected):
    assert case.run(fallback=False).outputs["y0"].tolist() == expected


def test_forbidding_the_fallback_lists_every_op_that_needs_it():
    model = onnx_model("g(float[2,2,2] x) => (float[2] y) { a = DFT(x)  b = DFT(a)  y = Det(b) }")
    with pytest.raises(npulab.InputError, match=r"DFT \(2\), Det \(1\)"):
        npulab.compile(model, fallback=False)


@pytest.mark.parametrize(
    "x", [np.float32([[-3, 1, 2], [0, 0, 0]]), np.float64([[-3, 1, 2]]), np.int64([-3, 1, 2])], ids=str
)
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Scaler", {"offset": [0.5, 1.0, 2.0], "scale": [0.5, 2.0, 3.0]}),
        ("Scaler", {"offset": [0.5], "scale": [0.5]}),
        ("FeatureVectorizer", {"inputdimensions": [3]}),
        (
            "LinearClassifier",
            {"coefficients": floats(9).tolist(), "intercepts": [0.0] * 3, "classlabels_ints": [5, 7, 9]},
        ),
    ],
    ids=str,
)
def test_a_classical_op_takes_any_dtype_and_a_single_sample(op_type, attributes, x):
    model = classical(op_type, x, outputs=1 + (op_type == "LinearClassifier"), **attributes)
    assert_close(npulab.run(model, {"x0": x}).outputs, runtime_outputs(model, {"x0": x}))


def test_a_linear_regressor_takes_a_single_sample_of_integers():
    x = np.int64([-3, 1, 2])
    model = classical("LinearRegressor", x, coefficients=[0.5, 2.0, 3.0], intercepts=[0.25])
    assert_close(npulab.run(model, {"x0": x}).outputs, {"y0": np.float32([[6.75]])})
