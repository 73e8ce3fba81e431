"""Custom ops on the command line."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from npulab import ops
from npulab.compiler.graph.registry import OPS
from tests.support.onnx_models import floats, onnx_model

EXAMPLE = Path(__file__).parents[4] / "examples" / "custom_op.py"
HALVE = """
from __future__ import annotations
from npulab import ops

class Halve(ops.CustomOp):
    axes: tuple[int, ...] = ()

    def infer(self, x):
        return x

    def compute(self, x):
        return x / 2  # secret
"""
BOTH = ("--ops", EXAMPLE, "--ops", "halve.py")


@pytest.fixture(autouse=True)
def _files(tmp_path):
    model = onnx_model(
        """g (float[4,3] x) => (float[4,2] y) {
            p = MatMul(x, w)
            s = com.example.Snake<frequency=2.0>(p)
            y = custom.Halve(s)
        }""",
        w=floats(3, 2),
    )
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("com.example", "custom"))
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=floats(4, 3))
    (tmp_path / "halve.py").write_text(HALVE)


@pytest.mark.parametrize(
    "command",
    ["run --out run", "train --outputs s --out run", "compile -o m.npum", "inspect", "inspect --graph", "check"],
)
def test_each_command_needs_and_takes_the_files(cli, command):
    verb, *flags = command.split()
    refused = cli(verb, "model.onnx", *flags)
    assert (refused.status, "com.example.Snake" in refused.err) == (2, True)
    assert cli(verb, "model.onnx", *flags, *BOTH).status == 0


def test_a_compiled_model_holds_no_code_and_needs_the_files_only_for_a_full_run(cli):
    assert cli("compile", "model.onnx", "-o", "m.npum", *BOTH).status == 0
    del OPS["Snake"], OPS["Halve"]
    for command in ("check", "inspect --tasks", "run --timing-only --out timed"):
        assert cli(*command.split(), "m.npum").status == 0
    refused = cli("run", "m.npum", "--out", "run")
    assert (refused.status, Path("run").exists()) == (2, False)
    assert "no kernel for the op Snake" in refused.err
    assert "--ops FILE.py" in refused.err
    assert cli("run", "m.npum", "--out", "run", "--inputs", "in.npz", *BOTH).status == 0
    product = floats(4, 3) @ floats(3, 2)
    np.testing.assert_allclose(np.load("run/outputs.npz")["y"], (product + np.sin(2 * product) ** 2 / 2) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "bad.py is not a file"),
        ("def (", "it is not valid Python"),
        ("\0", "it is not valid Python"),
        ("x = 1", "it defines no custom op"),
        ("\nimport absent_module", "ModuleNotFoundError: No module named 'absent_module' (bad.py, line 2)"),
        ("raise SystemExit(0)", "SystemExit"),
        (HALVE.replace("Halve", "Other") + "1 / 0", "ZeroDivisionError"),
        (HALVE.replace("Halve", "Relu"), "npulab has an op called Relu already"),
        (HALVE, "the op Halve is defined in"),
    ],
)
def test_a_bad_file_is_one_short_error_and_leaves_no_op_behind(cli, text, message):
    if text:
        Path("bad.py").write_text(text)
    ops.load_ops("halve.py")
    before = dict(OPS)
    finished = cli("check", "model.onnx", "--ops", "bad.py")
    assert (finished.status, finished.err.count("\n")) == (2, 1)
    assert message in finished.err
    assert before == OPS


def test_a_file_may_be_loaded_again_and_may_take_its_ops_from_a_neighbour(tmp_path):
    (tmp_path / "neighbour_of_the_test.py").write_text(HALVE)
    (tmp_path / "front.py").write_text("from neighbour_of_the_test import Halve")
    for file in ("front.py", "front.py", "halve.py", "halve.py"):
        assert ops.load_ops(tmp_path / file) == ["Halve"]
