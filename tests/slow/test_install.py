"""npulab works once installed, with nothing of the checkout within reach."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SHAPES = "input_ids:1,128;attention_mask:1,128;token_type_ids:1,128"


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def built_wheel(checkout, folder):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout, cwd=folder)
    (wheel,) = folder.glob("npulab-*.whl")
    return wheel


def git_url(checkout, folder):
    if not (checkout / ".git").exists():
        pytest.skip("this copy of the source is not a git repository")
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("requirement", [built_wheel, git_url])
def test_a_fresh_installation_runs_minilm(requirement, request, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / "bin"
    call(programs / "pip", "install", "--no-compile", requirement(request.config.rootpath, tmp_path), cwd=tmp_path)

    call(programs / "npulab", "run", MINILM, "--input-shape", SHAPES, "--out", "run", cwd=tmp_path)

    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["fallback"], summary["violations"]) == ({}, [])
    assert {"outputs.npz", "timeline.json", "timeline.png"} <= {file.name for file in (tmp_path / "run").iterdir()}
    imported = call(programs / "python", "-c", "import npulab.compiler as c; print(c.__file__)", cwd=tmp_path)
    assert Path(imported.strip()).resolve().is_relative_to(tmp_path.resolve())
