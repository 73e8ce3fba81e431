"""StopGradient and PreventGradient: identities that only the backward pass notices."""

import numpy as np
import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model

X, W, TARGET = floats(4, 4), floats(4, 4, seed=1), floats(4, 4, seed=2)
BATCH = {"x": X, "target": TARGET}


def model(nodes):
    return onnx_model(f"g (float[4,4] x) => (float[4,4] y) {{ h = MatMul(x, w) {nodes} }}", w=W)


@pytest.mark.parametrize("barrier", ["StopGradient", "PreventGradient"])
def test_a_barrier_costs_nothing_and_hinders_no_fusion(barrier):
    plain, barred = (
        npulab.run(model(nodes), {"x": X}) for nodes in ("y = Relu(h)", f"s = npulab.{barrier}(h) y = Relu(s)")
    )
    assert barred.summary["step_ns"] == plain.summary["step_ns"]
    np.testing.assert_allclose(barred.outputs["y"], np.maximum(X @ W, 0), atol=1e-6)


def test_a_stopped_factor_counts_as_a_constant_even_behind_an_op_with_no_gradient():
    source = model("s = npulab.StopGradient(h) m = Hardmax(s) f = Mul(m, s) y = Mul(h, f)")
    h = X @ W
    factor = h * (h == h.max(1, keepdims=True))
    expected = W - 0.1 * X.T @ (2 * (h * factor - TARGET) * factor / h.size)
    np.testing.assert_allclose(npulab.train(source, BATCH, lr=0.1).weights["w"], expected, atol=1e-5)


def test_a_prevented_gradient_refuses_training_with_its_reason():
    with pytest.raises(npulab.InputError, match="node 'y': it is not smooth"):
        npulab.train(model('y = npulab.PreventGradient<reason = "it is not smooth">(h)'), BATCH)
