"""A run says when its values rest on made-up ones, and when they are spoilt on any rank."""

import numpy as np
import onnx
import pytest

import npulab
from npulab.profiling.render.text.runs import describe_run
from tests.support.onnx_models import floats, onnx_model

DENSE = onnx_model("g (float[n,4] x) => (float[n,4] y) { y = MatMul(x, w) }", w=floats(4, 4))
WEIGHTLESS = onnx_model(
    "g (float[2,4] x) => (float[2,4] y) { w = ConstantOfShape(shape)  y = MatMul(x, w) }", shape=np.int64([4, 4])
)
ROWS = {"input_shapes": "x:2,4"}


@pytest.mark.parametrize(("command", "names"), [("run", ["x"]), ("train", ["x", "target"])])
def test_made_up_inputs_are_named_wherever_a_run_is_shown(command, names, cli, tmp_path):
    onnx.save(DENSE, "m.onnx")
    said = cli(command, "m.onnx", "--input-shape", "x:2,4", "--seed", 7, "--out", "run").out
    run = npulab.Run.load("run")
    run.report("page.html")
    assert run.summary["made_up"] == {"inputs": names, "seed": 7, "weights": []}
    for text in (said, cli("inspect", "run").out, (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert "random values from seed 7" in text


def test_given_inputs_and_a_timing_only_run_make_nothing_up():
    assert "made_up" not in npulab.run(DENSE, {"x": floats(2, 4)}).summary
    assert "made_up" not in npulab.train(DENSE, {"x": floats(2, 4), "target": floats(2, 4)}).summary
    assert "made up" not in describe_run(npulab.run(WEIGHTLESS, timing_only=True))


def test_a_dynamic_model_says_that_its_inputs_are_made_up():
    assert npulab.run(DENSE, input_shapes="x:1~4,4").summary["made_up"]["inputs"] == ["x"]


def test_accuracy_on_made_up_inputs_says_so():
    assert "made-up" in str(npulab.accuracy(DENSE, **ROWS))
    assert npulab.accuracy(DENSE, **ROWS).as_json()["made_up"]["inputs"] == ["x"]
    assert "made" not in str(npulab.accuracy(DENSE, {"x": floats(2, 4)}))


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_model_without_its_weights_says_so(precision):
    run = npulab.run(WEIGHTLESS, {"x": floats(2, 4)}, precision=precision)
    assert run.summary["made_up"]["weights"] == ["w"]
    assert "no values for 'w'" in describe_run(run)


def test_nan_on_a_later_rank_is_reported_with_the_rank():
    spoilt = floats(2, 4)
    spoilt[1, 0] = np.nan
    run = npulab.run(DENSE, [{"x": floats(2, 4)}, {"x": floats(2, 4)}, {"x": spoilt}])
    assert (run.summary["not_finite"], run.summary["not_finite_ranks"]) == ({"y": [4, 8]}, [2])
    assert "'y' (4 of 8) on rank 2" in describe_run(run)


def test_weights_that_the_last_step_spoils_are_reported_though_its_loss_is_finite():
    run = npulab.train(DENSE, {"x": floats(2, 4) * 1e10, "target": floats(2, 4)}, lr=1e30)
    assert None not in run.summary["loss"]
    assert run.summary["not_finite"] == {"w": [int(np.sum(~np.isfinite(run.weights["w"]))), 16]}


def test_accuracy_does_not_pass_outputs_that_are_nan_in_float32_too():
    root = onnx_model("g (float[2] x) => (float[2] y) { y = Sqrt(x) }")
    assert "float32 itself gives NaNs in 'y'" in str(npulab.accuracy(root, {"x": np.float32([-1, 4])}))
    with pytest.raises(npulab.InputError, match="nothing to compare"):
        npulab.accuracy(root, {"x": np.float32([-1, -4])})
