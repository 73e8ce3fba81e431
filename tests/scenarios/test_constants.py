"""Constants and variables."""

import numpy as np
import pytest

import npulab
from tests.support.builds import data_tasks
from tests.support.onnx_models import onnx_model

V = 'v = npulab.Variable<name="v", initial=float[2] {1, 2}>()'


def test_22_an_assignment_that_no_output_reads_runs_and_its_value_persists(proven):
    source = onnx_model(f"""g (float[2] x) => (float[2] y) {{
        {V}
        y = Add(v, x)
        unread = npulab.Assign(v, y)
    }}""")
    totals = iter(np.float32([[11, 22], [111, 222]]))
    proof = proven(source, lambda x: {"y": next(totals)}, inputs=[{"x": [10.0, 20.0]}, {"x": [100.0, 200.0]}])
    assert data_tasks(proof.model)["unread"].op == "Assign"
    assert proof.runtime.variables()["v"].tolist() == [111, 222]


@pytest.mark.parametrize("node", ["<initial=1.5>()", "()", "<initial=float[1] {1}>(x)", "<initial=float {1}, n=1>()"])
def test_22_a_variable_that_is_declared_wrongly_is_a_clear_error(node):
    with pytest.raises(npulab.InputError, match=r"node 'y' \(Variable\): it takes no inputs, a tensor as `initial`"):
        npulab.compile(onnx_model(f"g (float[1] x) => (float[1] y) {{ y = npulab.Variable{node} }}"))
