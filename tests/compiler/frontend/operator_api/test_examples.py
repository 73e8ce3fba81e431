"""The examples that build graphs from operators."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import npulab
from npulab import ops

ROOT = Path(__file__).parents[4]


@pytest.mark.parametrize("example", ["operator_api", "custom_op"])
def test_an_example_lowers_its_loss_in_each_step(capsys, example):
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    losses = [float(word) for word in capsys.readouterr().out.splitlines()[-1].split()[1:]]
    assert (np.diff(losses) < 0).tolist() == [True] * 3


def test_the_gradient_of_the_example_op_is_the_slope_of_its_kernel():
    ops.load_ops(ROOT / "examples" / "custom_op.py")

    def loss(w):
        return (w + np.sin(2 * w) ** 2 / 2) ** 2

    x = ops.Input("x", (1,))
    ops.Snake(ops.Mul(x, ops.Constant([0.3], name="w")), frequency=2)
    run = npulab.train(ops.graph([x]), {"x": [1.0], "target": [0.0]}, lr=0.1)
    np.testing.assert_allclose(run.weights["w"], [0.3 - 0.1 * (loss(0.3001) - loss(0.2999)) / 0.0002], rtol=1e-4)
