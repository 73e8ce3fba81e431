"""A trace that is too large for Arrow. It takes over 2 GiB of memory to find out."""

import pytest

import npulab
from tests.support.onnx_models import onnx_model

pytestmark = pytest.mark.slow


def test_a_run_whose_names_overflow_a_column_is_refused():
    model = onnx_model("g(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.node[0].name = "n" * 2**20
    with pytest.raises(npulab.InputError, match="2 GiB in a column; run fewer steps"):
        npulab.run(model, steps=2100, timing_only=True)
