import json
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest

import npulab
from examples import large_model
from tests.support.onnx_models import assert_close, runtime_outputs

ROOT = Path(__file__).parent.parent


@pytest.fixture
def python(monkeypatch):
    def call(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")

    return call


@pytest.mark.parametrize("example", ["tensor_parallel", "pipeline"])
def test_a_split_model_has_the_falling_losses_of_the_whole_one(python, capsys, example):
    python(f"examples/{example}.py")
    split, whole = (list(map(float, line.split()[1:])) for line in capsys.readouterr().out.splitlines())
    assert split == whole
    assert (np.diff(split) < 0).tolist() == [True] * 3


def test_the_transformer_is_valid_onnx_and_runs_as_onnx_runtime_runs_it(python, tmp_path):
    python("examples/transformer.py", path := tmp_path / "transformer.onnx")
    onnx.checker.check_model(path, full_check=True)
    inputs = {"tokens": np.random.default_rng(0).integers(256, size=(8, 64))}
    assert_close(npulab.run(path, inputs).outputs, runtime_outputs(path, inputs))


def test_the_demo_lowers_its_loss_on_a_mesh_of_eight(python, cli):
    recipe = (ROOT / "Makefile").read_text().split("\ndemo:")[1].split("\n\n")[0].replace("\\\n", "")
    (_, *write), (_, *train) = map(shlex.split, recipe.splitlines()[1:])
    python(*write)
    finished = cli(*train, "--steps", 2)
    assert (finished.status, "8 × 910B2" in finished.out, "tp 2, pp 4" in finished.out) == (0, True, True)
    first, second = json.loads(Path("demo/run/summary.json").read_text())["loss"]
    assert second < first == pytest.approx(np.log(128), rel=0.05)


@pytest.mark.parametrize("flags", [["--timing-only", "--steps", 1], pytest.param([], marks=pytest.mark.slow)])
def test_the_transformer_hides_most_of_its_reduces_and_lowers_its_loss(python, cli, flags):
    (_, *write), (_, *train) = map(shlex.split, (ROOT / "examples/transformer.py").read_text().splitlines()[2:4])
    python(*write)
    finished = cli(*train, *flags)
    assert finished.status == 0
    assert "8 × 910B2" in finished.out
    assert all(step["hidden_ns"] > step["exposed_ns"] for step in pq.read_table("run/steps.parquet").to_pylist())
    losses = json.loads(Path("run/summary.json").read_text())["loss"]
    assert (np.diff(losses) < 0).tolist() == ([] if flags else [True, True])


def assert_large_model_agrees_with_hand_figures(run, layers):
    """One of 16 ranks: an eighth of each layer, whole embeddings, 2,048 tokens, and the 910B2's data sheet."""
    sharded, embedding = layers * (4 * 4096 * 512 + 3 * 4096 * 1376), 32_000 * 4096
    parameters = sharded + 2 * embedding + (2 * layers + 1) * 4096
    assert run.summary["memory"]["variables"] == pytest.approx(3 * 4 * parameters, rel=1e-3)  # with AdamW's moments

    tasks = [task for task in run.tasks.to_pylist() if task["rank"] == 0]
    sums = [task for task in tasks if task["kind"] == "collective" and ".sum" in task["name"]]
    assert [task["input_types"] for task in sums] == [["f32[1,2048,4096]"]] * 4 * layers  # two forward, two backward

    # Nanoseconds at the peak rates. A server's all-reduce sends an eighth of its bytes over each link, twice.
    cube = 6 * 2048 * (sharded + embedding) / 354e3
    update = 7 * 4 * parameters / 1600  # AdamW reads four tensors and writes three
    links = 2 * 4 * (len(sums) * 2048 * 4096 + 2 * embedding) / 8 / 28
    network = 4 * (sharded + 2 * embedding / 8) / (0.7 * 25)

    def busy(column, value):
        return sum(task["solo_ns"] for task in tasks if task[column] == value)

    assert cube < busy("op_class", "matmul") < 2 * cube
    assert update < busy("op_class", "optimizer") < 2 * update
    assert network + links < busy("kind", "collective") < network + 2 * links
    assert network + links < run.summary["step_ns"][0] < network + 2 * (links + cube + update)


def test_two_layers_of_the_large_model_take_the_memory_and_time_worked_out_by_hand(monkeypatch):
    monkeypatch.setattr(large_model, "LAYERS", 2)
    assert_large_model_agrees_with_hand_figures(large_model.train(16), layers=2)


@pytest.mark.slow
def test_the_large_model_takes_the_memory_and_time_worked_out_by_hand(python, capsys, tmp_path):
    python("examples/large_model.py", 16, tmp_path / "run")
    run = npulab.Run.load(tmp_path / "run")
    assert_large_model_agrees_with_hand_figures(run, layers=32)
    assert capsys.readouterr().out == f"a step takes {run.summary['step_ns'][0] / 1e6:.1f} ms\n"
