"""The nine networks in the onnx wheel. Their weights are constant, so they test schedules more than values."""

import numpy as np
import pytest

import npulab
from tests.support.builds import STREAM_POLICIES
from tests.support.onnx_models import LIGHT_NETWORKS

CHEAP = ["shufflenet", "squeezenet"]
COSTLY = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "vgg19", "zfnet512"]


def summary_of(network, **options):
    return npulab.run(LIGHT_NETWORKS / f"light_{network}.onnx", timing_only=True, **options).summary


@pytest.mark.parametrize("network", [*CHEAP, *COSTLY])
def test_it_passes_the_check_with_no_fallback_and_within_its_bounds(network):
    summary = summary_of(network)
    assert (summary["violations"], summary["fallback"]) == ([], {})
    assert summary["step_ns"][0] >= summary["step_bound_ns"] > 0
    assert summary["memory"]["activations"] >= summary["memory"]["activations_bound"] > 0


def test_the_branches_of_inception_gain_from_several_streams():
    auto, engine, single = (summary_of("inception_v1", streams=policy) for policy in STREAM_POLICIES)
    assert auto["counts"]["streams"] > 1
    assert auto["step_ns"] < min(engine["step_ns"], single["step_ns"])


@pytest.mark.parametrize("network", [*CHEAP, *(pytest.param(name, marks=pytest.mark.slow) for name in COSTLY)])
def test_a_full_run_reads_no_poison_and_gives_the_same_numbers_on_the_plainest_schedule(network):
    path = LIGHT_NETWORKS / f"light_{network}.onnx"
    run, plainest = npulab.run(path, jitter=1), npulab.run(path, streams="single", memory="unshared")
    ((name, output),) = run.outputs.items()
    assert run.summary["violations"] == []
    assert not np.isnan(output).any()
    np.testing.assert_array_equal(output, plainest.outputs[name])
