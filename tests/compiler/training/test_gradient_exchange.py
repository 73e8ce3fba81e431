"""The dtype in which gradients travel, and when they leave."""

import numpy as np
import pytest

import npulab
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights, rows_of, sent_bytes


@pytest.mark.parametrize(("precision", "micro_batch"), [("bf16", None), ("fp16", None), ("fp16", 2)])
def test_half_gradients_take_half_the_bytes_and_lose_their_scale_in_the_update(precision, micro_batch):
    options = {"ranks": 2, "precision": precision, "micro_batch": micro_batch, "lr": 0.1, "clip_grad": 100}
    wide, half = (npulab.train(mlp(), batch_of(), grad_dtype=dtype, **options) for dtype in ("fp32", "half"))
    assert (sent_bytes(wide), sent_bytes(half)) == ({"all_reduce": 4 * 144}, {"all_reduce": 2 * 144})
    assert_same_weights(half.weights, descend(mlp_weights(), batch_of(), 0.1)[0], atol=3e-4)
    assert half.summary["violations"] == []


def test_a_sum_of_float16_gradients_that_overflows_lowers_the_scale():
    batch = {"x": np.zeros((2, 8), np.float32), "target": np.full((2, 8), 3000, np.float32)}
    weights = {name: 0 * weight for name, weight in mlp_weights(1).items()}
    options = {"ranks": 2, "precision": "fp16", "grad_dtype": "half", "lr": 1e-3}
    run = npulab.train(mlp(1, weights=weights), batch, **options)
    assert run.summary["loss_scale"] == 8  # at 128, each rank's gradient is 48,000
    assert_same_weights(run.weights, descend(weights, batch, 1e-3)[0], atol=1e-3)


def test_half_gradients_are_refused_in_a_float32_step():
    with pytest.raises(npulab.InputError, match=r"--grad-dtype half.*--precision bf16"):
        npulab.train(mlp(), batch_of(), grad_dtype="half")


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_without_overlap_no_bucket_leaves_during_the_backward_pass(micro_batch):
    def is_overlapped(overlap):
        run = npulab.train(mlp(4), batch_of(), ranks=2, bucket_mb=0, micro_batch=micro_batch, overlap=overlap)
        assert_same_weights(run.weights, descend(mlp_weights(4), batch_of(), 0.01)[0])
        products = (row for row in rows_of(run, kind="kernel", phase="backward") if "MatMul" in row["op"])
        return rows_of(run, kind="collective")[0]["start_ns"] < max(row["end_ns"] for row in products)

    assert (is_overlapped(True), is_overlapped(False)) == (True, False)
