import numpy as np
import pytest

import npulab
from npulab import InputError, parse_graph
from tests.support.onnx_models import floats
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights, rows_of

CLOSENESS = {"fp16": 2e-3, "mixed": 2e-3, "bf16": 2e-2}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
@pytest.mark.parametrize(("mode", "closeness"), CLOSENESS.items())
def test_training_in_each_mode_lowers_the_loss_and_stays_near_plain_descent(mode, closeness, loss, ranks):
    batch = batch_of() | ({} if loss == "mse" else {"target": np.arange(8)})
    run = npulab.train(mlp(), batch, ranks=ranks, loss=loss, lr=0.3, steps=6, precision=mode)
    weights, losses = descend(mlp_weights(), batch, lr=0.3, steps=6)
    assert run.summary["violations"] == []
    assert run.summary["loss"][-1] < 0.9 * run.summary["loss"][0]
    np.testing.assert_allclose(run.summary["loss"], losses, rtol=closeness)
    assert_same_weights(run.weights, weights, atol=closeness)


@pytest.mark.parametrize("mode", CLOSENESS)
def test_the_cube_runs_narrow_while_weights_optimiser_state_buckets_and_loss_are_float32(mode):
    run = npulab.train(mlp(), batch_of(), ranks=2, optimizer="adamw", precision=mode)

    def dtypes(rows):
        return {type.partition("[")[0] for row in rows for type in (*row["input_types"], *row["output_types"])}

    assert dtypes(rows_of(run, engine="cube")) == {"bf16" if mode == "bf16" else "f16"}
    assert dtypes(rows_of(run, op="ApplyAdamW")) == {"f32", "i32"}
    assert dtypes(rows_of(run, kind="collective")) == dtypes(rows_of(run, op="ReduceMean")) == {"f32"}


def test_master_weights_gather_steps_that_are_too_small_for_bfloat16():
    before = mlp_weights()["w1"]
    run = npulab.train(mlp(), batch_of(), lr=1e-4, steps=3, precision="bf16")
    expected = descend(mlp_weights(), batch_of(), lr=1e-4, steps=3)[0]["w1"] - before
    np.testing.assert_allclose(run.weights["w1"] - before, expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize(("loss_scale", "moved"), [(None, 1), (1, 0)])
def test_the_loss_scale_saves_gradients_that_float16_would_round_to_zero(loss_scale, moved):
    """Each of the 65,536 outputs is off by 2**-12, so its gradient is 2**-27, an eighth of float16's least value."""
    graph = parse_graph("""
        x = Input(type=f32[4096,16])
        w = Constant(weight=f32[16,16](0), name="w")
        y = MatMul(x, w)
        return y
    """)
    batch = {"x": np.ones((4096, 16), np.float32), "target": np.full((4096, 16), 2**-12, np.float32)}
    run = npulab.train(graph, batch, lr=1, precision="fp16", loss_scale=loss_scale)
    np.testing.assert_array_equal(run.weights["w"], np.full((16, 16), moved * 4096 * 2**-27))


def test_gradients_that_overflow_at_the_first_scale_cost_no_weights():
    graph = parse_graph("""
        x = Input(type=f32[1,16])
        w = Constant(weight=f32[16,1](0), name="w")
        y = MatMul(x, w)
        return y
    """)
    runtime, x = npulab.Runtime(), np.ones((1, 16), np.float32)
    for target, expected in ((1, 2**-4), (4097, 2**-4 + 256)):  # the second gradient is 8,192, before any scale
        batch = {"x": x, "target": np.float32([[target]])}
        run = npulab.train(graph, batch, lr=2**-5, precision="fp16", runtime=runtime)
        np.testing.assert_array_equal(run.weights["w"], np.full((16, 1), expected))
    assert run.summary["loss_scale"] == 0.5
    assert "overflows" not in run.summary


@pytest.mark.parametrize("loss_scale", [0, -1, float("inf"), float("nan")])
def test_a_loss_scale_must_be_positive_and_finite(loss_scale):
    with pytest.raises(InputError, match="the loss scale must be a number above 0"):
        npulab.train(mlp(), precision="fp16", loss_scale=loss_scale, inputs=batch_of())


FIRST = f"""
x = Input(type=f32[8,8])
up = Constant(weight=f32[8,8]({(floats(8, 8) / 3).tolist()}), name="up")
product = MatMul(x, up)
hidden = Tanh(product)
"""
SECOND = f"""
down = Constant(weight=f32[8,8]({(floats(8, 8, seed=1) / 3).tolist()}), name="down")
y = MatMul(hidden, down)
return y
"""


@pytest.mark.parametrize("keep", ["", "hidden", "y"])
@pytest.mark.parametrize(("mode", "closeness"), CLOSENESS.items())
def test_pipeline_stages_agree_on_dtype_and_scale_whichever_keeps_a_node(mode, closeness, keep):
    stages = [FIRST + "Send(hidden, source=0, target=1)", "hidden = Recv(source=0, target=1, shape=(8, 8))" + SECOND]
    split = npulab.train(list(map(parse_graph, stages)), batch_of(), lr=0.2, steps=4, precision=mode, keep_dtype=keep)
    whole = npulab.train(parse_graph(FIRST + SECOND), batch_of(), lr=0.2, steps=4)
    np.testing.assert_allclose(split.summary["loss"], whole.summary["loss"], rtol=closeness)
    np.testing.assert_allclose(split.weights["up"], whole.weights["up"], atol=closeness)


def test_keeping_a_node_keeps_its_gradient_too():
    run = npulab.train(mlp(), batch_of(), precision="fp16", keep_dtype="product0")
    written = [row["output_types"][0][:3] for row in rows_of(run, engine="cube") if "product0" in row["nodes"]]
    assert written == ["f32", "f32"]


def test_a_keep_pattern_that_matches_on_no_rank_is_refused():
    with pytest.raises(InputError, match=r"'norm\*' matches no node"):
        npulab.train(mlp(), batch_of(), precision="fp16", keep_dtype="norm*")
