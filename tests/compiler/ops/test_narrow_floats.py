"""The kernels of attention, recurrence, sampling, indexing and quantisation, in a precision mode."""

import numpy as np
import pytest

from tests.support import kernel_cases
from tests.support.onnx_models import assert_close, runtime_outputs

SMOOTH = kernel_cases.ATTENTION + kernel_cases.RECURRENT + kernel_cases.EINSUMS + kernel_cases.INDEXING
ONE_OF_EACH = {case.op_type: case for case in SMOOTH + kernel_cases.SAMPLING}


@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=str)
def test_in_float16_a_kernel_stays_near_its_float32_result(case):
    opset = case.opsets[0]
    expected = runtime_outputs(case.model(opset), case.feeds)
    assert_close(case.run(opset, precision="fp16").outputs, expected, tolerance=0.02)


@pytest.mark.parametrize("case", kernel_cases.QUANTIZATION, ids=str)
def test_no_precision_mode_rounds_a_scale(case):
    opset = case.opsets[0]
    for name, expected in case.run(opset).outputs.items():
        np.testing.assert_array_equal(case.run(opset, precision="bf16").outputs[name], expected, strict=True)
