"""Quantised models: exact sums on the cube, and weights that stay small."""

import numpy as np
import pytest

import npulab
from tests.support.kernel_cases import QUANTIZATION, signed
from tests.support.nodes import Case
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

PRODUCTS = [case for case in QUANTIZATION if "MatMul" in case.op_type or "Conv" in case.op_type]


@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_integers_are_multiplied_on_the_cube(case):
    kernels = [task for task in case.run().tasks.to_pylist() if task["op"] == case.op_type]
    assert [task["engine"] for task in kernels] == ["cube"]


def test_a_sum_beyond_the_integers_of_float32_is_exact():
    a, b = np.full((1, 4097), 255, np.uint8), np.full((4097, 1), -127, np.int8)
    assert Case("MatMulInteger", a, b).run().outputs["y0"].tolist() == [[-4097 * 255 * 127]]


def test_a_vector_of_zero_points_has_one_for_each_row_on_the_left_and_each_column_on_the_right():
    fives = np.full((2, 2), 5, np.uint8)
    case = Case("MatMulInteger", fives, fives, np.uint8([1, 2]), np.uint8([0, 4]))
    assert case.run().outputs["y0"].tolist() == [[2 * 4 * 5, 2 * 4 * 1], [2 * 3 * 5, 2 * 3 * 1]]


def test_a_qdq_model_matches_onnx_runtime_and_keeps_its_weights_in_bytes():
    model = onnx_model(
        """g(float[4,256] x) => (float[4,256] y) {
            q = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear(w, scale)  y = MatMul(a, b)
        }""",
        w=signed(256, 256),
        scale=np.float32(0.03),
        zero=np.uint8(128),
    )
    inputs = {"x": floats(4, 256)}
    run = npulab.run(model, inputs, fallback=False)
    assert_close(run.outputs, runtime_outputs(model, inputs))
    assert run.summary["memory"]["weights"] < 2 * 256 * 256
