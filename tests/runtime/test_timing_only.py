"""A timing-only run gives a full run's trace, and touches neither weights nor activations."""

from dataclasses import replace

import pytest

import npulab
from npulab.compiler.graph.weights import Stored, Weight
from npulab.simulator.engine.memory import Allocation
from npulab.simulator.trace import SCHEMAS
from tests.support.builds import STREAM_POLICIES, branching_model
from tests.support.devices import device_with

PETABYTE = 1 << 50
ROOMY = device_with(hbm_bytes=PETABYTE, host_bytes=PETABYTE)
HUGE_WEIGHTS = """
    x = Input(type=f16[1,4194304])
    w = Constant(weight=f16[4194304,4194304]({}))
    t = Transpose(w)
    y = MatMul(x, t)
    return y
"""
HUGE_INPUT = "x = Input(type=f32[4194304,4194304])\ny = Relu(x)\nreturn y"


def never(*_):
    pytest.fail("a timing-only run touched memory")


@pytest.mark.parametrize("jitter", [None, 5])
@pytest.mark.parametrize("streams", STREAM_POLICIES)
def test_it_gives_the_same_tables_and_figures_as_a_full_run(streams, jitter):
    model = npulab.compile(branching_model(), streams=streams)
    full, timed = (npulab.run(model, steps=2, jitter=jitter, timing_only=only) for only in (False, True))
    assert [table for table in SCHEMAS if getattr(full.trace, table) != getattr(timed.trace, table)] == []
    assert {key for key in full.summary if full.summary[key] != timed.summary[key]} <= {"timing_only", "wall_s"}
    assert (list(full.outputs), timed.outputs) == (["y"], {})


def test_it_reads_no_weight_and_backs_no_device_memory(monkeypatch):
    model = npulab.compile(branching_model())
    unreadable = replace(model, weights=tuple(Weight(weight.type, Stored(never)) for weight in model.weights))
    monkeypatch.setattr(Allocation, "bytes", property(never))
    assert npulab.run(unreadable, timing_only=True).summary["violations"] == []


@pytest.mark.parametrize(
    ("text", "part", "least"),
    [
        (HUGE_WEIGHTS.format("..."), "weights", 1 << 45),
        (HUGE_WEIGHTS.format(1), "weights", 1 << 45),
        (HUGE_INPUT, "io", 1 << 47),
    ],
    ids=["weightless", "filled", "input"],
)
def test_it_works_for_a_model_far_larger_than_this_computer_where_a_full_run_is_refused(text, part, least):
    model = npulab.compile(npulab.parse_graph(text), device=ROOMY)
    summary = npulab.run(model, timing_only=True).summary
    assert summary["violations"] == []
    assert summary["memory"][part] >= least
    assert summary["step_ns"][0] >= least / ROOMY.memory.l2_gb_s
    with pytest.raises(npulab.InputError, match=r"a full run keeps .* TiB .* try --timing-only"):
        npulab.run(model)


def test_a_full_run_names_a_weight_that_has_no_values():
    graph = npulab.parse_graph(
        "x = Input(type=f32[4])\nbias = Constant(weight=f32[4](...))\ny = Add(x, bias)\nreturn y"
    )
    with pytest.raises(npulab.InputError, match=r"weight 'bias' has no values.*--timing-only"):
        npulab.run(graph)
