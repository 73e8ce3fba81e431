"""A custom op's scratch memory."""

import numpy as np
import pytest

import npulab
from npulab import ops
from tests.support.builds import data_tasks


def sorting(sizes):
    class Sorted(ops.CustomOp):
        def infer(self, x):
            return x

        def compute(self, x):
            return np.sort(x)

        def workspaces(self, inputs, outputs):
            return sizes(inputs[0])

    x = ops.Input("x", (250,))
    return ops.graph([x], {"y": Sorted(x, name="sort")})


def test_it_gets_the_workspaces_that_it_asks_for_and_then_those_of_a_directive():
    directives = {"memory": {"nodes": {"sort": {"workspaces": [1]}}}}
    model = npulab.compile(sorting(lambda x: [2 * x.nbytes]), directives=directives)
    run = npulab.run(model, {"x": np.arange(250, dtype=np.float32)[::-1]})
    assert [space.type.nbytes for space in data_tasks(model)["sort"].workspaces] == [2000, 1]
    assert (model.memory["activations"], run.summary["violations"]) == (2048 + 512, [])
    assert run.outputs["y"].tolist() == list(range(250))


@pytest.mark.parametrize("sizes", [[0], [-512], [1.5], 512, None])
def test_anything_but_a_list_of_positive_sizes_is_refused(sizes):
    with pytest.raises(npulab.InputError, match="node 'sort' asks for the workspaces"):
        npulab.compile(sorting(lambda x: sizes))
