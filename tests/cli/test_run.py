"""`npulab run`, and the folder that it writes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq

import npulab
from npulab.cli import progress
from tests.support.builds import without_event
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

TASK_COLUMNS = {
    "task",
    "rank",
    "step",
    "stream",
    "kind",
    "name",
    "op",
    "engine",
    "sync_id",
    "log_id",
    "start_ns",
    "end_ns",
}
ACCESS_COLUMNS = {"task", "pool", "address", "size", "write", "tensor"}


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_it_writes_a_run_folder_and_prints_what_an_engineer_reads_first(cli):
    finished = cli("run", "towers.onnx", "--inputs", "in.npz", "--out", "runs/first", "--steps", 2)
    assert (finished.status, finished.err) == (0, "")
    for part in ("towers on 910B2", "step time", "bound", "64.00 GiB", "stream", "MatMul", "passed", "timeline.png"):
        assert part in finished.out

    folder = Path("runs/first")
    summary = read_json(folder / "summary.json")
    assert (summary["format"], summary["device"], summary["ranks"]) == (2, "910B2", 1)
    assert (summary["fallback"], summary["violations"], summary["counts"]["nodes"]) == ({}, [], 6)
    assert summary["counts"].keys() >= {"tasks", "streams", "events", "notifies"}
    assert summary["memory"].keys() >= {"activations", "activations_bound", "weights", "variables", "io", "p2p", "host"}
    assert summary["wall_s"].keys() >= {"load", "compile", "simulate", "check", "write"}
    assert [step >= summary["step_bound_ns"] > 0 for step in summary["step_ns"]] == [True, True]

    with np.load(folder / "outputs.npz") as outputs:
        assert_close(dict(outputs), runtime_outputs("towers.onnx", {"x": floats(4, 64)}))

    tasks, accesses = (pq.read_table(folder / f"{name}.parquet") for name in ("tasks", "accesses"))
    assert set(tasks.column_names) >= TASK_COLUMNS
    assert set(accesses.column_names) >= ACCESS_COLUMNS
    assert len(set(tasks["task"].to_pylist())) == tasks.num_rows == 2 * summary["counts"]["tasks"]
    assert set(tasks["step"].to_pylist()) == {0, 1}
    assert set(tasks["stream"].to_pylist()) == set(range(-1, summary["counts"]["streams"]))
    assert set(tasks["kind"].to_pylist()) >= {"kernel", "copy", "mark", "notify_record", "notify_wait"}
    assert set(accesses["task"].to_pylist()) <= set(tasks["task"].to_pylist())
    assert pq.read_table(folder / "ranks.parquet").to_pylist() == [{"rank": 0, "simulated_as": 0}]

    assert {event["name"] for event in read_json(folder / "timeline.json") if event["ph"] == "X"} >= set("abcefy")
    assert (folder / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_flags_reach_the_run_and_json_prints_its_summary_and_nothing_else(cli, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    options = {
        "device": "Ascend910b2",
        "streams": "single",
        "memory": "unshared",
        "seed": 3,
        "jitter": 4,
        "outputs": "f",
    }
    flags = (f"--{name}={value}" for name, value in options.items())
    finished = cli("run", "towers.onnx", "-o", "run", "--json", *flags)
    summary, expected = json.loads(finished.out), npulab.run("towers.onnx", **options)
    assert summary == read_json("run/summary.json")
    assert summary | {"wall_s": {}} == expected.summary | {"wall_s": {}}
    with np.load("run/outputs.npz") as outputs:
        assert_close(dict(outputs), expected.outputs, tolerance=0)
    assert {"compiling", "simulating step 1 of 1", "writing run"} <= set(finished.err.splitlines())


def test_a_second_run_replaces_the_first_and_the_users_files_lose_nothing(cli, listing):
    Path("notes").mkdir()
    Path("notes/summary.json").write_text("mine")
    before = listing()
    assert cli("run", "towers.onnx", "--out", ".").status == 0
    assert Path("outputs.npz").exists()
    assert cli("run", "towers.onnx", "--out", ".", "--timing-only", "--steps", 3).status == 0
    assert len(read_json("summary.json")["step_ns"]) == 3
    assert not Path("outputs.npz").exists()
    assert before.items() <= listing().items()
    assert list(Path().glob(".*")) == []


def test_a_failed_run_leaves_the_earlier_one_as_it_was(cli, listing, monkeypatch):
    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    cli("run", "towers.onnx", "--out", "run")
    before = listing()
    monkeypatch.setattr(pq, "write_table", disk_full)
    finished = cli("run", "towers.onnx", "--out", "run", "--steps", 2)
    assert (finished.status, finished.err) == (
        2,
        "error: cannot write run: No space left on device; nothing was changed\n",
    )
    assert listing() == before


def test_a_race_exits_with_1_and_leaves_the_folder_that_shows_it(cli):
    graph = npulab.parse_graph("x = Input(type=f32[8])\na = Neg(x)\nb = Abs(a)\nc = Cast(a, to=f64)\nreturn b, c")
    without_event(npulab.compile(graph, directives={"streams": {"labels": {"c": "side"}}}), "a -> c").save("racy.npum")
    finished = cli("run", "racy.npum", "--out", "run")
    assert (finished.status, "FAILED" in finished.out) == (1, True)
    assert read_json("run/summary.json")["violations"]
    for subject in ("run", "racy.npum"):
        checked = cli("check", subject, "--json")
        assert (checked.status, json.loads(checked.out)["passed"]) == (1, False)


def test_a_deadlock_exits_with_1_and_writes_nothing(cli, listing):
    before = listing()
    finished = cli("run", "towers.onnx", "--out", "run", "--fault", "lost-notify:0:done")
    assert (finished.status, finished.out) == (1, "")
    assert "deadlock" in finished.err
    assert "host waits for notify 1 (done)" in finished.err
    assert listing() == before


def test_outputs_that_overflow_are_pointed_out(cli):
    onnx.save(onnx_model("g (float[3] x) => (float[3] y) { y = Exp(x) }"), "exp.onnx")
    np.savez("x.npz", x=np.float32([1, 12, 13]))
    arguments = "run", "exp.onnx", "--inputs", "x.npz", "--out", "run"
    assert "infinite" not in cli(*arguments).out
    assert "NaN or infinite values in 'y' (2 of 3); `npulab accuracy`" in cli(*arguments, "--precision", "fp16").out
    Path("run/outputs.npz").unlink()  # inspecting must not need them
    assert "'y' (2 of 3)" in cli("inspect", "run").out
