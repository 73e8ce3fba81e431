"""Random ops cannot match another library's draws. They match its types, and the distributions that ONNX states."""

import numpy as np
import pytest
from onnx import TensorProto

from npulab.compiler.graph.registry import OPS
from npulab.compiler.ops.random import Random
from tests.support.nodes import Case, at_each_version, opsets_of
from tests.support.onnx_models import runtime_outputs

DRAWS = 20_000
ONES = np.ones(DRAWS, np.float32)
UNIFORM_SPREAD = 12**-0.5

# The mean and standard deviation of each case's draws.
MOMENTS = {
    Case("RandomNormal", shape=[DRAWS]): (0, 1),
    Case("RandomNormal", shape=[2, DRAWS], mean=3.0, scale=0.5, dtype=TensorProto.DOUBLE): (3, 0.5),
    Case("RandomNormalLike", ONES, mean=-1.0): (-1, 1),
    Case("RandomUniform", shape=[DRAWS], low=2.0, high=6.0): (4, 4 * UNIFORM_SPREAD),
    Case("RandomUniformLike", ONES.astype(np.int32), dtype=TensorProto.FLOAT): (0.5, UNIFORM_SPREAD),
    Case("Bernoulli", 0.2 * ONES): (0.2, 0.4),
    Case("Multinomial", np.log(np.float32([[8, 2]])), sample_size=DRAWS): (0.2, 0.4),
    Case("Dropout", ONES, 0.2, True, since=12): (1, 0.5),
}


@at_each_version(MOMENTS)
def test_draws_have_the_stated_distribution_and_the_type_that_onnx_runtime_gives(case, opset):
    drawn = case.run(opset, fallback=False).outputs["y0"]
    theirs = runtime_outputs(case.model(case.opsets[0]), case.feeds)["y0"]
    mean, deviation = MOMENTS[case]
    assert (drawn.dtype, drawn.shape) == (theirs.dtype, theirs.shape)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), abs=4 * deviation / DRAWS**0.5)


def test_every_version_of_every_random_op_has_a_case():
    needed = {(name, opset) for name, op in OPS.items() if issubclass(op, Random) for opset in opsets_of(name)}
    before_training_mode = {("Dropout", 9), ("Dropout", 10)}
    assert needed - {(case.op_type, opset) for case in MOMENTS for opset in case.opsets} == before_training_mode


def test_draws_repeat_with_the_seed_and_change_with_the_seed_or_the_step():
    def drawn(**options):
        return Case("RandomUniform", shape=[4]).run(**options).outputs["y0"].tolist()

    assert drawn(seed=1) == drawn(seed=1)
    assert drawn(seed=1) not in (drawn(seed=2), drawn(seed=1, steps=2))


def test_the_mask_of_a_dropout_marks_what_it_kept():
    outputs = Case("Dropout", ONES, 0.5, True, outputs=2).run().outputs
    np.testing.assert_array_equal(outputs["y0"], 2 * outputs["y1"])
