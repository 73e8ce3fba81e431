"""Files that users have stored must open in every later version. Never write those in `1/` anew: migrate them.

The model in them is `Relu(x @ [[1, 2], [3, 4]] + [-10, 1])`.
"""

from pathlib import Path

import numpy as np
import pytest

import npulab

STORED = Path(__file__).parent / "1"
X, Y = [[1, 1], [5, 6], [0, 0]], [[0, 7], [13, 35], [0, 1]]


@pytest.mark.parametrize(("file", "rows"), [("static.npum", 2), ("hybrid.npum", 1), ("hybrid.npum", 3)])
def test_a_compiled_model_runs(file, rows):
    run = npulab.run(npulab.compile(STORED / file), {"x": np.float32(X[:rows])})
    assert (run.outputs["y"].tolist(), run.summary["violations"]) == (Y[:rows], [])


def test_a_run_folder_is_read_checked_reported_and_compared_with_its_snapshot(tmp_path):
    run = npulab.Run.load(STORED / "run")
    assert (run.outputs["y"].tolist(), run.summary["step_ns"]) == (Y[:2], [5802])
    assert npulab.check(STORED / "run").passed
    assert not npulab.diff(STORED / "run.schedule", run).changed
    run.report(tmp_path / "report.html")
    assert "Check passed" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_device_file_is_read():
    assert npulab.Runtime(STORED / "device.toml").device.cores.cube == 12
