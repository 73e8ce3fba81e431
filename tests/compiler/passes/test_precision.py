import ml_dtypes
import numpy as np
import pytest

import npulab
from npulab import parse_graph

MLP = """
    x = Input(type=f32[4,8])
    w = Constant(weight=f32[8,8](0.1))
    product = MatMul(x, w)
    active = Relu(product)
    y = Softmax(active)
    return y
"""


@pytest.mark.parametrize(("mode", "dtype"), [("fp16", np.float16), ("mixed", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_matrix_product_rounds_its_operands_adds_in_float32_and_rounds_once(mode, dtype):
    graph = parse_graph("a = Input(type=f32[4,512])\nb = Input(type=f32[512,4])\ny = MatMul(a, b)\nreturn y")
    rng = np.random.default_rng(0)
    a, b = rng.random((4, 512), np.float32), rng.random((512, 4), np.float32)
    y = npulab.run(graph, {"a": a, "b": b}, precision=mode).outputs["y"]
    exact = a.astype(dtype).astype(np.float64) @ b.astype(dtype).astype(np.float64)
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, exact.astype(dtype).astype(np.float32))
