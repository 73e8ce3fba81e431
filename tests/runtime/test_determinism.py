"""The same model, options and seed give the same bytes, in any process."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import npulab
from tests.support.builds import STREAM_POLICIES
from tests.support.onnx_models import LIGHT_NETWORKS, onnx_model

NOISY = onnx_model(
    """g (float[4000] x) => (float[4000] a, float[4000] b, float[4000] normal, float[4000] y) {
        a = RandomUniformLike<low=2.0, high=4.0>(x)
        b = RandomUniformLike<low=2.0, high=4.0>(x)
        normal = RandomNormal<shape=[4000], mean=5.0, scale=2.0>()
        y = Add(x, normal)
    }"""
)
DIGESTS = """
import hashlib, pathlib, sys
import npulab
from npulab.simulator.trace import SCHEMAS

for path in sys.argv[1:]:
    model = npulab.compile(path)
    model.save("model.npum")
    run = npulab.run(model, seed=7, jitter=3, steps=2, timing_only="light" in path)
    tables = repr([run.trace.table(name).to_pydict() for name in SCHEMAS]).encode()
    outputs = b"".join(array.tobytes() for array in run.outputs.values())
    print(*(hashlib.sha256(part).hexdigest() for part in (pathlib.Path("model.npum").read_bytes(), tables, outputs)))
"""


def draws(model=NOISY, **options):
    outputs = npulab.run(model, {"x": np.zeros(4000, np.float32)}, **options).outputs
    return {name: values.tolist() for name, values in outputs.items()}


def test_model_files_tables_and_outputs_do_not_depend_on_the_process(tmp_path):
    onnx.save(NOISY, tmp_path / "noisy.onnx")
    command = [sys.executable, "-c", DIGESTS, "noisy.onnx", LIGHT_NETWORKS / "light_inception_v1.onnx"]
    first, second = (
        subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}, text=True).split()
        for seed in ("1", "2")
    )
    assert len(first) == 6
    assert first == second


def test_random_ops_draw_from_their_distributions():
    values = {name: np.array(drawn) for name, drawn in draws().items()}
    assert 2 <= values["a"].min() < 2.01 < 3.99 < values["a"].max() <= 4
    four_standard_errors = 4 * 2 / np.sqrt(4000)
    assert (values["normal"].mean(), values["normal"].std()) == pytest.approx((5, 2), abs=four_standard_errors)


def test_a_node_draws_once_for_all_its_readers_and_apart_from_its_twin():
    values = draws()
    assert values["y"] == values["normal"]
    assert values["a"] != values["b"]


@pytest.mark.parametrize("other", [{"seed": 1}, {"steps": 2}])
def test_another_seed_or_step_draws_other_values(other):
    usual, changed = draws(), draws(**other)
    assert [name for name in usual if usual[name] == changed[name]] == []


def test_each_rank_draws_its_own_values():
    first, second = npulab.run([NOISY, NOISY]).rank_outputs
    assert first["normal"].tolist() != second["normal"].tolist()


@pytest.mark.parametrize("streams", STREAM_POLICIES)
def test_draws_do_not_depend_on_the_schedule(streams):
    assert draws(streams=streams, jitter=1) == draws()
