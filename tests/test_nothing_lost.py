"""Outputs appear whole or not at all, and never in place of the user's own files."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import onnx
import pytest

import npulab
from npulab.compiler.files import atomic
from tests.support.damage import MEASURED, TABLE
from tests.support.onnx_models import floats, onnx_model
from tests.support.runs import trained

pytestmark = pytest.mark.usefixtures("blank_timelines")

MODEL = onnx_model("g (float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=floats(32, 32))
COMMANDS = {
    "run/tasks.parquet": "run model.onnx --out run",
    "out.bin": "compile model.onnx --out out.bin",
    "out.html": "report given --out out.html",
    "export/timeline.json": "export given --format perfetto --out export",
    "out.csv": "predict table.csv --out out.csv",
    "out.toml": "calibrate measured.csv --out out.toml",
}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    onnx.save(MODEL, folder / "model.onnx")
    npulab.run(MODEL).save(folder / "given")
    (folder / "table.csv").write_text(TABLE)
    (folder / "measured.csv").write_text(MEASURED)
    return folder


@pytest.fixture
def here(given, tmp_path):
    return shutil.copytree(given, tmp_path, dirs_exist_ok=True)


@contextmanager
def full_disk():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("command", COMMANDS.values())
def test_a_command_replaces_its_own_output_but_not_on_a_full_disk(cli, here, command):
    assert [cli(*command.split()).status for _ in range(2)] == [0, 0]
    before = contents(here)
    with full_disk():
        done = cli(*command.split())
    assert (done.status, contents(here)) == (2, before)
    assert f"cannot write {command.split()[-1]}: File too large" in done.err


@pytest.mark.parametrize(("file", "command"), [*COMMANDS.items(), ("out.png", COMMANDS["out.toml"])])
def test_a_file_of_the_users_is_left_alone(cli, here, file, command):
    (here / file).parent.mkdir(exist_ok=True)
    (here / file).write_text("the only copy of my notes\n")
    before = contents(here)
    done = cli(*command.split())
    assert (done.status, contents(here)) == (2, before)
    assert Path(file).name in done.err


def test_a_fit_does_not_replace_figures_that_the_user_added_to_an_earlier_one(cli, here):
    cli(*COMMANDS["out.toml"].split())
    edited = (here / "out.toml").read_text().replace("\n\n#", "\nhbm_gb_s = 900\n\n#", 1)
    (here / "out.toml").write_text(edited)
    assert cli(*COMMANDS["out.toml"].split()).status == 2
    assert (here / "out.toml").read_text() == edited


def test_a_run_replaces_only_what_the_earlier_one_wrote(cli, here):
    (here / "given/report.html").write_text("mine")
    assert cli("run", "model.onnx", "--out", "given").status == 0
    assert (here / "given/report.html").read_text() == "mine"
    (here / "given/weights.npz").write_text("mine")
    assert "has its own weights.npz" in cli("run", "model.onnx", "--out", "given").err


def after_each_move(monkeypatch, act):
    def publish(finished, target, move=atomic.publish):
        move(finished, target)
        act()

    monkeypatch.setattr(atomic, "publish", publish)


def test_a_kill_at_any_moment_leaves_a_whole_run_or_none_and_a_folder_that_the_next_run_takes(here, monkeypatch):
    new, left = trained(layers=1), []
    with monkeypatch.context() as patching:
        after_each_move(patching, lambda: left.append(shutil.copytree(here / "given", here / f"left{len(left)}")))
        new.save(here / "given")
    *partial, whole = left
    assert len(partial) > 20
    assert npulab.Run.load(whole).tasks == new.tasks
    for folder in partial:
        with pytest.raises(npulab.InputError, match=r"has no (tasks|accesses)\.parquet"):
            npulab.check(folder)
        npulab.profiling.run.folder.require_writable(folder)


@pytest.mark.parametrize("moves", [0, 12, 20])
def test_ctrl_c_while_a_run_moves_in_brings_the_earlier_one_back(here, monkeypatch, moves):
    before, done = contents(here), count()
    after_each_move(monkeypatch, lambda: next(done) == moves and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        trained(layers=1).save(here / "given")
    assert contents(here) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_no_draft_and_no_traceback(here, number):
    before, command = contents(here), [sys.executable, "-m", "npulab", "run", "model.onnx", "--out", "given"]
    with subprocess.Popen(command, cwd=here, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(here.glob("given/.npulab-*/run/device.json")):
            time.sleep(0.002)
        process.send_signal(number)
        assert (process.wait(), process.stderr.read().strip()) == (128 + number, "")
    assert contents(here) == before


def test_a_closed_pipe_does_not_look_like_a_failed_check(here):
    with subprocess.Popen(
        [sys.executable, "-m", "npulab", "check", "given"], cwd=here, stdout=subprocess.PIPE
    ) as process:
        process.stdout.close()
    assert process.returncode == 0


def test_a_run_that_stalls_says_why_in_json_and_that_the_earlier_one_stays(cli, here):
    before = contents(here)
    done = cli("train", "model.onnx", "--ranks", 2, "--fault", "lost-notify:1:bucket 0", "-o", "given", "--json")
    assert (done.status, contents(here)) == (1, before)
    assert "deadlock" in json.loads(done.out)["violations"][0]["message"]
    assert "nothing was written to given" in done.err
