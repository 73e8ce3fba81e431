import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest

import npulab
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


@pytest.mark.parametrize("flags", [["--timing-only", "--steps", 1], pytest.param([], marks=pytest.mark.slow)])
def test_the_demo_hides_most_of_its_reduces_and_lowers_its_loss(python, cli, flags):
    recipe = (ROOT / "Makefile").read_text().split("\ndemo:")[1].split("\n\n")[0].replace("\\\n", "")
    (_, *write), (_, *train) = map(shlex.split, recipe.splitlines()[1:])
    python(*write)
    finished = cli(*train, *flags)
    assert finished.status == 0
    assert "8 × 910B2" in finished.out
    assert all(step["hidden_ns"] > step["exposed_ns"] for step in pq.read_table("demo/run/steps.parquet").to_pylist())
    losses = json.loads(Path("demo/run/summary.json").read_text())["loss"]
    assert (np.diff(losses) < 0).tolist() == ([] if flags else [True, True])


@pytest.mark.slow
def test_the_large_model_trains_on_two_servers(python, capsys):
    python("examples/large_model.py", 16)
    assert re.fullmatch(r"a step takes [1-9]\d+\.\d ms\n", capsys.readouterr().out)
