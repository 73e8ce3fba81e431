"""Patterns are fused before the backward pass is derived, so that each gets one gradient kernel."""

from collections import Counter

import numpy as np
import pytest

import npulab
from tests.support.fusing import attention_work, model_of
from tests.support.onnx_models import floats

ATTENTION = """
    q = MatMul(x, w); kt = Transpose<perm=[0,1,3,2]>(x); s = MatMul(q, kt); masked = Add(s, mask); p = Softmax(masked)
    y = MatMul(p, q)
"""
RANGES = "key = Range(first, end, step); query = Unsqueeze(key, last); seen = LessOrEqual(key, query);"


def kernels(run):
    return [task for task in run.trace.tasks.to_pylist() if task["kind"] == "kernel"]


def causal_attention(length):
    lines = f"{RANGES} mask = Where(seen, zero, low); {ATTENTION}"
    numbers = {"first": 0, "end": length, "step": 1, "last": [1], "zero": 0.0, "low": -1e9}
    return model_of(f"float[1,2,{length},16] x", lines, w=floats(16, 16), **numbers)


def test_activations_grow_linearly_with_the_sequence():
    short, long = (npulab.train(causal_attention(length), timing_only=True, steps=1) for length in (4096, 32768))
    assert long.summary["memory"]["activations"] <= 8.5 * short.summary["memory"]["activations"]
    assert Counter(task["op"] for task in kernels(long))["AttentionGrad"] == 1


def test_a_disabled_pass_stays_disabled():
    run = npulab.train(causal_attention(8), timing_only=True, steps=1, disable_passes="attention")
    assert {"Softmax", "SoftmaxGrad"} <= {task["op"] for task in kernels(run)}


@pytest.mark.parametrize(("kept", "dtype"), [((), "float16"), (["p"], "float32"), (["OpType::Softmax"], "float32")])
def test_a_kept_part_keeps_the_whole_kernel_and_its_gradient_wide(kept, dtype):
    with attention_work() as work:
        npulab.train(causal_attention(8), timing_only=True, steps=1, precision="fp16", keep_dtype=kept)
    assert [each.inputs[0].dtype for each in work.values()] == [dtype] * 2


@pytest.mark.parametrize("is_learnt", [False, True], ids=["a stored mask", "a learnt bias"])
def test_a_step_is_pytorchs(is_learnt):
    torch = pytest.importorskip("torch")
    arrays = {"w": floats(4, 4), "mask": floats(5, 5) if is_learnt else np.triu(np.full((5, 5), -1e9, np.float32), 1)}
    batch = {"x": floats(1, 2, 5, 4), "target": floats(1, 2, 5, 4, seed=1)}
    with attention_work() as work:
        run = npulab.train(model_of("float[1,2,5,4] x", ATTENTION, **arrays), batch, steps=1, lr=1)
    w, mask, x, target = (torch.tensor(each, requires_grad=True) for each in (*arrays.values(), *batch.values()))
    torch.nn.functional.mse_loss((x @ w @ x.mT + mask).softmax(-1) @ x @ w, target).backward()
    np.testing.assert_allclose(run.weights["w"], (w - w.grad).detach(), atol=1e-5)
    np.testing.assert_allclose(run.weights["mask"], (mask - is_learnt * mask.grad).detach(), atol=1e-5)
    assert work["AttentionGrad"].causal != is_learnt
