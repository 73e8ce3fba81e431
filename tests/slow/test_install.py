"""npulab works once installed, with nothing of the checkout within reach."""

import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.support.onnx_models import assert_close, runtime_outputs

pytestmark = pytest.mark.slow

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


def installed(folder, *requirements):
    """The programs of a new environment."""
    venv.create(folder / "venv", with_pip=True)
    call(folder / "venv" / "bin" / "pip", "install", "--no-compile", *requirements, cwd=folder)
    return folder / "venv" / "bin"


def lowest_versions(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for requirement in map(Requirement, project["dependencies"]):
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        yield f"{requirement.name}=={lowest}"


@pytest.mark.parametrize("requirement", [pytest.param(built_wheel, marks=pytest.mark.smoke), git_url])
def test_a_fresh_installation_runs_minilm(requirement, minilm, request, tmp_path):
    programs = installed(tmp_path, requirement(request.config.rootpath, tmp_path))

    call(programs / "npulab", "run", minilm, "--input-shape", SHAPES, "--out", "run", cwd=tmp_path)

    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["fallback"], summary["violations"]) == ({}, [])
    assert {"outputs.npz", "timeline.json", "timeline.png"} <= {file.name for file in (tmp_path / "run").iterdir()}
    imported = call(programs / "python", "-c", "import npulab.compiler as c; print(c.__file__)", cwd=tmp_path)
    assert Path(imported.strip()).resolve().is_relative_to(tmp_path.resolve())


@pytest.mark.smoke
def test_the_commands_work_with_the_lowest_versions_that_are_declared(request, tmp_path):
    checkout = request.config.rootpath
    programs = installed(tmp_path, built_wheel(checkout, tmp_path), *lowest_versions(checkout))

    def npulab(words, *more):
        return call(programs / "npulab", *words.split(), *more, cwd=tmp_path)

    call(programs / "python", checkout / "examples" / "transformer.py", "model.onnx", cwd=tmp_path)
    np.savez(tmp_path / "inputs.npz", **(inputs := {"tokens": np.random.default_rng(0).integers(256, size=(8, 64))}))
    assert "--precision" in npulab("run --help")
    npulab("compile model.onnx -o model.npum")
    npulab("run model.npum --inputs inputs.npz --out run")
    assert_close(dict(np.load(tmp_path / "run" / "outputs.npz")), runtime_outputs(tmp_path / "model.onnx", inputs))
    assert "8 × 910B2" in npulab("train model.onnx --ranks 8 --loss cross-entropy --timing-only --out training")
    npulab("check", checkout / "tests" / "formats" / "1" / "run")
    npulab("report run -o report.html")
    assert "Check passed" in (tmp_path / "report.html").read_text(encoding="utf-8")
    (tmp_path / "sizes.csv").write_text("op,ranks,bytes\nall_reduce,8,1024\n", encoding="utf-16")
    assert json.loads(npulab("predict sizes.csv --out times.csv --json"))["skipped"] == 0
