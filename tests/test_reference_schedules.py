"""Our own reference models, held to their snapshots. `pytest --update-schedules` accepts a change that is meant."""

import pytest

import npulab
from tests.support.onnx_models import LIGHT_NETWORKS
from tests.support.runs import trained


@pytest.mark.parametrize("network", ["inception_v1", "resnet50", "squeezenet"])
def test_inference_in_fp16(expect, network):
    run = npulab.run(LIGHT_NETWORKS / f"light_{network}.onnx", precision="fp16", timing_only=True)
    expect(run).no_violations().matches_snapshot()


def test_training_on_eight_ranks(expect):
    expect(trained(ranks=8)).no_violations().hidden_at_least("50%").matches_snapshot()
