"""Local sweeps that are stopped, or go wrong."""

import json
import signal
import subprocess
import sys

import onnx
import pytest

import npulab
from tests.support.sweeps import Traps, eventually, has_ended, perceptron

pytestmark = pytest.mark.slow


@pytest.fixture
def traps(tmp_path):
    with Traps(tmp_path) as laid:
        yield laid


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_sweep_leaves_no_worker_and_no_table_and_resumes(cli, traps, tmp_path, stop):
    arguments = [*traps.arguments, "batch=1..3", "--workers", "1", "--json"]
    traps.set("hold", 2)
    with subprocess.Popen([sys.executable, "-m", "npulab", *arguments]) as sweep:
        try:
            ((worker, _),) = eventually(lambda: traps.visitors(2))
            eventually(lambda: '"ok"' in (tmp_path / "out" / "sweep.jsonl").read_text())
        finally:
            sweep.send_signal(stop)
    eventually(lambda: has_ended(worker))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["sweep.jsonl"]

    traps.clear("hold", 2)
    facts = json.loads(cli(*arguments).out)
    assert (facts["reused"], len(facts["best"])) == (1, 3)
    assert [len(traps.visitors(batch)) for batch in (1, 2, 3)] == [1, 2, 1]


def test_a_point_that_crashed_is_tried_again_by_the_next_sweep(cli, traps):
    traps.set("die", 1)
    assert cli(*traps.arguments, "batch=1").status == 2
    traps.clear("die", 1)
    assert cli(*traps.arguments, "batch=1").status == 0


def test_a_point_that_deadlocks_is_a_row_and_fails_the_command(cli):
    onnx.save(perceptron(), "mlp.onnx")
    tasks = npulab.train("mlp.onnx", ranks=2, input_shapes="x:2,32", timing_only=True).tasks.to_pylist()
    collective = next(task["name"] for task in tasks if task["kind"] == "collective")
    grid = "batch=2", "ranks=2", f"fault=none,lost-notify:1:{collective}"
    finished = cli("sweep", "mlp.onnx", *grid, "--train", "--timing-only", "--out", "out", "--json")
    facts = json.loads(finished.out)
    assert finished.status == 1
    assert [row["status"] for row in facts["best"] + facts["failed"]] == ["ok", "violation"]
