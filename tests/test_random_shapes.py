"""Random models with changing shapes, against ONNX Runtime."""

import gc

from hypothesis import event, given
from hypothesis import strategies as st

import npulab
from npulab.compiler.options import StreamPolicy
from tests.support.effort import examples
from tests.support.onnx_models import assert_close, runtime_outputs
from tests.support.shifting import KNOWN_MOVES, MOVES, shifting_inputs, shifting_model

seeds = st.integers(0, 1000)
options = st.fixed_dictionaries(
    {
        "streams": st.sampled_from(StreamPolicy),
        "static_ops": st.sampled_from([4, 1, -1]),
        "disable_passes": st.sampled_from([[], ["all"]]),
    }
)


def assert_right(model, source, rows, seed):
    inputs = shifting_inputs(rows, seed)
    run = npulab.run(model, inputs, steps=2, jitter=seed)
    assert_close(run.outputs, runtime_outputs(source, inputs), tolerance=0)
    assert run.summary["violations"] == []
    assert run.summary["step_ns"][-1] >= run.summary["step_bound_ns"]
    assert run.summary["memory"]["activations"] >= run.summary["memory"]["activations_bound"]
    return run


@examples(50)
@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=10), options, st.sampled_from([0, 1, 5, 200]), seeds)
def test_any_dynamic_model_passes_its_check_and_matches_onnx_runtime_under_jitter(moves, options, rows, seed):
    source = shifting_model(moves, seed)
    model = npulab.compile(source, input_shapes="x:-1,8", **options)
    event("submodels", min(len(model.submodels), 3))
    assert_right(model, source, rows, seed)


@examples(10)
@given(st.lists(st.sampled_from(KNOWN_MOVES), min_size=1, max_size=6), options, seeds)
def test_any_hybrid_model_matches_onnx_runtime_in_each_gear_and_between(moves, options, seed):
    source = shifting_model(moves, seed)
    model = npulab.compile(source, dynamic_batch_size="2,200", hybrid=True, **options)
    assert [assert_right(model, source, rows, seed).summary["shapes"]["gear"] for rows in (2, 3, 200)] == [0, None, 1]


def test_when_memory_is_reused_does_not_depend_on_pythons_collector():
    model = npulab.compile(shifting_model(MOVES * 2, 0), input_shapes="x:-1,8", static_ops=1)
    inputs, usual, accesses = shifting_inputs(40, 0), gc.get_threshold(), []
    assert model.submodels
    try:
        for threshold in (0, 20):
            gc.set_threshold(threshold, 2, 2)
            accesses.append(npulab.run(model, inputs).accesses)
    finally:
        gc.set_threshold(*usual)
    assert accesses[0].equals(accesses[1])
