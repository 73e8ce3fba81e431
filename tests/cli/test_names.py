"""Any legal name of a file or a tensor works, and none reaches the terminal as a control sequence."""

import os
import re
from pathlib import Path

import onnx
import pytest

import npulab
from npulab.cli import progress
from npulab.simulator.errors import printable
from tests.support.damage import MEASURED, TABLE
from tests.support.onnx_models import floats, onnx_model

CONTROL = "\x1b]0;title\x07\x9b2J\r"
AWKWARD = f"-try:1 [a]*$\\frac{{$ <i>{CONTROL}"


@pytest.fixture
def quietly(cli, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)

    def call(*words, status=0):
        done = cli(*words)
        assert done.status == status, done.err
        assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", done.out + done.err)
        return done

    return call


def dense():
    return onnx_model("g (float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=floats(32, 32))


@pytest.mark.parametrize("name", ["try:1", AWKWARD.ljust(249, "n"), os.fsdecode(b"caf\xe9")], ids=range(3))
def test_a_file_of_any_name_is_read_and_written(quietly, name):
    try:
        Path(f"{name}.onnx").write_bytes(dense().SerializeToString())
    except OSError:
        pytest.skip("this file system does not take the name")
    Path(f"{name}.toml").write_text('extends = "910B2"')
    Path(f"{name}.csv").write_text(TABLE)
    Path("beside.toml").write_text('memory.weight_files = "combined"')
    for _ in range(2):
        quietly("compile", f"--out={name}.npum", f"--device={name}.toml", "--directives=beside.toml", f"./{name}.onnx")
    quietly("run", f"--out={name}", "--", f"{name}.npum")
    quietly("check", "--", name)
    quietly("export", "--format=ascend", f"--out={name}.out", "--", name)
    quietly("predict", f"--out={name}.new", "--", f"{name}.csv")
    quietly("check", "--", f"{name}.none", status=2)
    assert npulab.Run.load(name).outputs["y"].shape == (4, 32)


def test_a_fit_finds_the_device_that_it_extends_from_a_linked_folder(quietly):
    Path("deep/down").mkdir(parents=True)
    Path("fits").symlink_to("deep/down")
    Path(f"{CONTROL}\x7f.toml").write_text('extends = "910B2"\nmemory.hbm_gb_s = 777')
    Path("measured.csv").write_text(MEASURED)
    quietly("calibrate", "measured.csv", f"--device={CONTROL}\x7f.toml", "--out=fits/$\\frac{$.toml")
    assert npulab.Runtime("fits/$\\frac{$.toml").device.memory.hbm_gb_s == 777


def test_a_nodes_name_is_printed_with_escapes_and_stored_as_it_is(quietly):
    model = dense()
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name = f"y\0{CONTROL}"
    onnx.save(model, "m.onnx")
    assert r"\x1b]0;title\x07" in quietly("run", "m.onnx", "--out", "run").out
    quietly("inspect", "m.onnx", "--tasks")
    quietly("devices", "910B2", CONTROL, status=2)
    assert list(npulab.Run.load("run").outputs) == [name]


def test_only_what_a_terminal_would_obey_is_escaped():
    assert printable("µs\t注意\n\x1b[2J\u202ecaf\udce9") == "µs\t注意\n" + r"\x1b[2J\u202ecaf\xe9"
