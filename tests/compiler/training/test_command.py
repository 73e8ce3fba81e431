import json

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights


@pytest.fixture
def train(cli):
    onnx.save(mlp(), "mlp.onnx")
    np.savez("batch.npz", **batch_of())
    return lambda *flags, model="mlp.onnx": cli("train", model, "--inputs", "batch.npz", "--out", "run", *flags)


def test_training_writes_the_weights_the_losses_and_the_step_trace(train, cli, tmp_path):
    finished = train("--ranks", 2, "--steps", 3, "--lr", 0.5, "--freeze", "b0")
    weights, losses = descend(mlp_weights(), batch_of(), 0.5, 3, frozen=["b0"])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert finished.status == 0
    assert_same_weights(np.load("run/weights.npz"), weights)
    assert summary["loss"] == pytest.approx(losses, rel=1e-6)

    steps = pq.read_table("run/steps.parquet").to_pylist()
    assert [(step["rank"], step["step"]) for step in steps] == [(rank, n) for rank in range(2) for n in range(3)]
    assert [step["iteration_ns"] for step in steps[:3]] == summary["step_ns"]
    for text in ("data wait", "fp to bp", "refresh", "544 B in 1 reduce", "hidden", "exposed", " → "):
        assert text in finished.out
        assert text in cli("inspect", "run").out
    assert "input-bound" not in finished.out
    assert cli("check", "run").status == 0

    events = json.loads((tmp_path / "run/timeline.json").read_text())
    assert {"fp → bp", "refresh", "reduce 0"} <= {event.get("name") for event in events}


def test_the_summary_tells_of_a_slow_input(train):
    assert "input-bound" in train("--steps", 2, "--input-rate", 10, "--timing-only").out


def test_the_summary_lists_what_was_trained(train, tmp_path):
    assert "3 parameters: b1, w0, w1" in train("--freeze", "b0", "--timing-only").out
    assert json.loads((tmp_path / "run/summary.json").read_text())["trained"] == ["b1", "w0", "w1"]


def test_the_summary_shows_a_straggler_and_not_a_peer_that_waits_for_it(train):
    assert "busiest" not in train("--ranks", 4, "--timing-only").out
    assert "(rank 2, the busiest)" in train("--ranks", 4, "--timing-only", "--fault", "slow-rank:2:3").out


def test_a_missing_gradient_comes_with_the_flags_that_get_round_it(cli):
    weights = {"first": floats(4, 4), "second": floats(4), "last": floats(2, 1)}
    body = "h = MatMul(x, first) g = Add(h, second) p = ReduceProd<axes=[1]>(g) y = Mul(p, last)"
    onnx.save(onnx_model(f"g (float[2,4] x) => (float[2,1] y) {{ {body} }}", opset=13, **weights), "m.onnx")
    flags = cli("train", "m.onnx", "--out", "run").err.rpartition(": ")[2].split()
    assert flags == ["--freeze", "first", "--freeze", "second"]
    assert "1 parameter: last" in cli("train", "m.onnx", "--out", "run", *flags).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 0", "number of ranks"),
        (
            "--ranks 3",
            "'x' has a batch of 8, which does not split evenly over 3 ranks that share it; try a batch of 6 or 9",
        ),
        ("--loss hinge", "one of mse, cross-entropy"),
        ("--optimizer adam", "one of sgd, momentum, adamw"),
        ("--lr -1", "the learning rate must be"),
        ("--lr nan", "the learning rate must be"),
        ("--bucket-mb -1", "the bucket size must be"),
        ("--bucket-mb inf", "the bucket size must be"),
        ("--input-rate 0", "the input rate must be"),
        ("--input-rate nan", "the input rate must be"),
        ("--freeze w9", "no parameter matches 'w9'; the parameters are 'w0', 'b0'"),
        ("--freeze *", "there is nothing to train"),
        ("--fp-point nowhere", "the fp point 'nowhere' names no node"),
        ("--bp-point nowhere", "the bp point 'nowhere' names no node"),
        ("--loss cross-entropy", "'target' has shape [8, 8]"),
        ("--input-shape y:2,8", "no input 'y'"),
        ("--fault slow-rank:1:2", "names rank 1, but there are 1"),
    ],
)
def test_a_bad_flag_is_a_short_error_and_writes_nothing(train, tmp_path, flags, message):
    finished = train(*flags.split())
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("batch", "loss", "message"),
    [
        ({"x": floats(8, 8)}, "mse", "no values were given for 'target'"),
        (batch_of() | {"target": np.full(8, 1)}, "mse", "use --loss cross-entropy"),
        (batch_of(rows=0), "mse", "is an empty f32[0,8]"),
        (batch_of() | {"label": floats(8)}, "mse", "no input 'label'"),
        (batch_of() | {"target": floats(8)}, "cross-entropy", "has dtype float32, but the model takes int64"),
        (batch_of() | {"target": np.full(8, 8)}, "cross-entropy", "target 8 is not one of the classes 0 to 7"),
        (batch_of() | {"target": np.full(8, -1)}, "cross-entropy", "target -1 is not one of the classes"),
    ],
)
def test_a_bad_batch_is_a_short_error(train, batch, loss, message):
    np.savez("batch.npz", **batch)
    finished = train("--loss", loss)
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[8, 8] x) => (float[8, 8] y) { y = Mul(x, w) }", "so the global batch needs 16 rows"),
        ("g (float[N, 8] x) => (float[N, 8] y) { y = Exp(x) }", "there is nothing to train"),
        ("g (float[N, 8] x) => (bool[N, 8] y) { y = Less(x, w) }", "cannot take the mse loss of the first output"),
        ("g (float[N, 8] x, float[N, 8] target) => (float[N, 8] y) { y = Mul(target, w) }", "an input named 'target'"),
    ],
)
def test_a_model_that_cannot_be_trained_is_a_short_error(train, text, message):
    onnx.save(onnx_model(text, w=floats(8)), "odd.onnx")
    finished = train("--ranks", 2, model="odd.onnx")
    assert finished.status == 2
    assert message in finished.err


def test_a_compiled_model_cannot_be_trained(train):
    npulab.compile(mlp(), input_shapes={"x": (8, 8)}).save("mlp.npum")
    finished = train(model="mlp.npum")
    assert finished.status == 2
    assert "train its source model" in finished.err
