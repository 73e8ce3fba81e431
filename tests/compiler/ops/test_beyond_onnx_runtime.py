"""What ONNX defines, but ONNX Runtime does not run or gets wrong. The values are worked out from the definitions."""

import math

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from tests.support.nodes import Case

LAST = np.iinfo(np.int64).max
ZERO = np.array(0, float8_e4m3fn)
ROW, COLUMN = np.array([[1.5, 2]], float8_e4m3fn), np.array([[0.5], [3]], float8_e4m3fn)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("Pad", np.int32([1, 2, 3]), [-4, 2]), np.int32([0])),
        (Case("Slice", np.int32([1, 2, 3]), [1], [LAST], [0], [-1]), np.int32([])),
        (Case("Pow", np.int64([3]), 39), np.int64([3**39])),
        (Case("Mod", np.float32([-1, 1]), np.float32([3, -3])), np.float32([2, -2])),
        (
            Case("Gemm", np.float32([[[1, 2]], [[3, 4]]]), np.float32([[1], [10]]), 0.5),
            np.float32([[[21.5]], [[43.5]]]),
        ),
        (
            Case("MaxPool", np.float32([[[1, 5, 2]]]), kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"),
            np.float32([[[5, 2, 5]]]),
        ),
        (
            Case("LRN", np.float32([[[1], [1]]]), size=2, alpha=2.0, beta=1.0, bias=0.0),
            np.float32([[[0.5], [1]]]),
        ),
        (Case("QLinearMatMul", ROW, 1.0, ZERO, COLUMN, 1.0, ZERO, 4.5, ZERO), np.array([[1.5]], float8_e4m3fn)),
        (
            Case("AffineGrid", np.float32([[[1, 0, 0], [0, 1, 5]]]), [1, 1, 1, 2], align_corners=1),
            np.float32([[[[-1, 5], [1, 5]]]]),
        ),
        (Case("Cast", np.float32([257, 259]), to=onnx.TensorProto.BFLOAT16), np.array([256, 260], bfloat16)),
    ],
    ids=lambda each: str(each) if isinstance(each, Case) else "",
)
def test_a_kernel_follows_the_definition(case, expected):
    outputs = case.run(onnx.defs.onnx_opset_version(), fallback=False).outputs
    np.testing.assert_array_equal(outputs["y0"], expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_floats_are_summed_wide_and_rounded_once(dtype):
    ones = np.ones((4096, 2), dtype)
    assert Case("ReduceSum", ones, [0], keepdims=0).run().outputs["y0"].tolist() == [4096, 4096]
    assert Case("MatMul", ones[:, 0], ones).run().outputs["y0"].tolist() == [4096, 4096]


def test_log_softmax_keeps_the_digits_of_a_near_certainty():
    result = Case("LogSoftmax", np.float32([0, -20])).run().outputs["y0"]
    assert result[0] == pytest.approx(-math.exp(-20), rel=1e-6, abs=0)


def test_a_large_mean_does_not_drown_the_statistics_of_a_layer_norm():
    outputs = Case("LayerNormalization", np.float32([[9998, 10002]]), [1.0, 1.0], epsilon=0.0, outputs=3).run().outputs
    assert [each.tolist() for each in outputs.values()] == [[[-1, 1]], [[10000]], [[0.5]]]


def test_the_log_sum_exp_of_integers_is_cut_only_at_the_end():
    assert Case("ReduceLogSumExp", np.int32([1, 1, 1, 1, 1, 1, 2]), keepdims=0).run(18).outputs["y0"] == 3


def test_an_image_with_no_pixels_has_indices_of_its_largest():
    case = Case("MaxPool", np.zeros((1, 1, 0), np.float32), kernel_shape=[2], pads=[1, 1], outputs=2)
    assert case.run().outputs["y1"].shape == (1, 1, 1)
