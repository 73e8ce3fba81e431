"""What ONNX defines, but ONNX Runtime does not run or gets wrong. The values are worked out from the definitions."""

import math

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

from tests.support.nodes import Case

LAST = np.iinfo(np.int64).max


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
