"""An op with no kernel of ours is expanded, if ONNX defines it as a function of other ops."""

import math

import numpy as np
import pytest

import npulab
from tests.support.nodes import Case, at_each_version, integers
from tests.support.onnx_models import floats, onnx_model

X, IMAGE, LABELS = floats(3, 4), floats(2, 3, 4, 5), integers(3, low=0, high=4)


@at_each_version(
    [
        Case("Shrink", X, lambd=0.3),
        Case("MeanVarianceNormalization", IMAGE),
        Case("NegativeLogLikelihoodLoss", X, LABELS, np.abs(floats(4)), ignore_index=int(LABELS[0])),
        Case("SoftmaxCrossEntropyLoss", X, LABELS, reduction="sum", outputs=2),
        Case("CenterCropPad", IMAGE, [2, 7], axes=[2, 3]),
    ]
)
def test_an_expanded_op_gives_what_onnx_runtime_gives_with_no_fallback(case, opset):
    case.assert_matches_onnx_runtime(opset, fallback=False)


def test_the_kernels_of_an_expanded_op_are_named_after_its_node():
    tasks = Case("Shrink", X).run(disable_passes="all").tasks.to_pylist()
    names = [task["name"] for task in tasks if task["kind"] == "kernel"]
    assert len(set(names)) > 1
    assert all(name.startswith("it/") for name in names)


def test_an_op_whose_definition_has_a_loop_runs_it_on_the_device():
    run = Case("LogCumSumExp", np.float32([0, 0]), axis=0).run(29)
    assert run.summary["fallback"] == {}
    assert run.outputs["y0"] == pytest.approx([0, math.log(2)])


@pytest.mark.parametrize(("summed_axis", "expected"), [(1, -math.exp(-20)), (0, 0)])
def test_a_log_softmax_that_is_spelt_out_keeps_the_digits_of_a_near_certainty(summed_axis, expected):
    model = onnx_model(
        """g(float[1,2] x) => (float[1,2] y) {
            peak = ReduceMax(x, last)  shifted = Sub(x, peak)  powers = Exp(shifted)
            total = ReduceSum(powers, summed)  log = Log(total)  y = Sub(shifted, log)
        }""",
        last=[1],
        summed=[summed_axis],
    )
    y = npulab.run(model, {"x": np.float32([[0, -20]])}).outputs["y"]
    assert y[0, 0] == pytest.approx(expected, rel=1e-6, abs=0)
