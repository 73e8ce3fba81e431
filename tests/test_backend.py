"""ONNX's backend interface, and ONNX's own node cases through it."""

import unittest
from collections import Counter

import numpy as np
import onnx
import onnx.backend.test
import pytest

import npulab
from benchmarks.conformance import Outcome, judge, node_cases
from npulab import backend
from tests.support.onnx_models import onnx_model

PASSING, PASSING_WITHOUT_FALLBACK = 2216, 2125
SUBTRACT = onnx_model("g(float[n] a, float[n] b) => (float[n] y, float[n] z) { y = Sub(a, b)  z = Neg(y) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.fixture(scope="module")
def verdicts():
    return {case.name: judge(case) for case in node_cases()}


def test_no_fewer_node_cases_pass_than_the_docs_say(verdicts):
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    assert counts[Outcome.OWN] >= PASSING_WITHOUT_FALLBACK
    assert counts[Outcome.OWN] + counts[Outcome.FALLBACK] >= PASSING


def test_no_node_case_gets_a_wrong_answer(verdicts):
    assert {name: verdict.detail for name, verdict in verdicts.items() if verdict.outcome is Outcome.DIFFERS} == {}


def test_the_runner_of_onnx_accepts_the_backend():
    node_cases()
    tests = onnx.backend.test.BackendTest(backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite([tests("test_lstm_defaults_cpu"), tests("test_lstm_defaults_cuda")]).run(result)
    assert (result.testsRun - len(result.skipped), result.errors, result.failures) == (1, [], [])


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}], ids=["list", "tuple", "mapping"])
def test_inputs_and_outputs_go_by_position_or_by_name(inputs):
    outputs = backend.run_model(SUBTRACT, inputs)
    assert (outputs[0].tolist(), outputs["z"].tolist()) == ([4, 5], [-4, -5])


def test_open_dimensions_are_bound_by_each_run():
    prepared = backend.prepare(SUBTRACT)
    assert [prepared.run([A[:length], B[:length]]).y.tolist() for length in (2, 1, 2)] == [[4, 5], [4], [4, 5]]


def test_one_node_runs_by_itself_at_the_opset_that_is_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 2), np.float32)
    assert backend.run_node(node, [x]).y.tolist() == [[0.5] * 2] * 2
    assert backend.run_node(node, [x], opset_version=11).y.tolist() == [[0.25] * 2] * 2


def test_the_fallback_can_be_forbidden():
    model = onnx_model("g(float[2,2] x) => (float y) { y = Det(x) }")
    assert backend.prepare(model).run(np.float32([[1, 2], [3, 4]])).y == pytest.approx(-2)
    assert (backend.is_compatible(model), backend.is_compatible(model, fallback=False)) == (True, False)
    with pytest.raises(npulab.InputError, match="no kernel for Det"):
        backend.prepare(model, fallback=False)


def test_an_input_is_never_taken_for_a_constant():
    model = onnx_model("g(float[n] x, int64[2] shape) => (float[2,1] y) { y = Reshape(x, shape) }")
    prepared = backend.prepare(model)
    assert [prepared.run([A, np.int64(shape)]).y.tolist() for shape in ([2, 1], [1, 2])] == [[[5], [7]], [[5, 7]]]


def test_each_run_draws_afresh_unless_it_has_a_seed():
    prepared = backend.prepare(onnx_model("g() => (float[4] y) { y = RandomUniform<shape=[4]>() }"))
    assert prepared.run([]).y.tolist() != prepared.run([]).y.tolist()
    assert prepared.run([], seed=5).y.tolist() == prepared.run([], seed=5).y.tolist()


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ([A], r"takes 2 input\(s\)"),
        ({"a": A}, "no values were given for 'b'"),
        ({"a": A, "b": B, "c": B}, "no input 'c'"),
    ],
)
def test_the_wrong_inputs_are_refused(inputs, reason):
    with pytest.raises(npulab.InputError, match=reason):
        backend.run_model(SUBTRACT, inputs)
