"""Random graphs, devices and options, against plain NumPy. `make fuzz` runs many more than the default suite."""

import numpy as np
import pytest
from hypothesis import event, given
from hypothesis import strategies as st

import npulab
from npulab.compiler.options import ConstantLifetime, MemoryPolicy, StreamPolicy
from npulab.compiler.passes.fusion import FUSIONS
from npulab.runtime.kernels import Kernels
from npulab.simulator.program.tasks import Kernel
from tests.support.devices import device_with
from tests.support.effort import examples
from tests.support.recipes import COLLECTIVES, LOCAL_MOVES, Move, Recipe, work_out


def one_of(*choices):
    return st.sampled_from(choices)


@st.composite
def recipes(draw, sizes=(3, 6, 12, 24, 48), control_edges=True, steered=False):
    ranks, size = draw(one_of(1, 1, 2, 4)), draw(one_of(*sizes))
    operands = st.integers(0, draw(one_of(1, 5, 100)))  # a short reach makes a deep graph, and a long one a wide graph
    kinds = one_of(None, *LOCAL_MOVES, "add", "add", "matmul", *COLLECTIVES * (ranks > 1), *["steer"] * steered)
    after = one_of(*[None] * 24, *range(6 * control_edges))
    drawn = [draw(st.builds(Move, kinds, operands, operands, st.integers(0, 11), after)) for _ in range(size)]
    moves = tuple(move for move in drawn if move.kind)  # so that a failing recipe shrinks to the moves that matter
    return Recipe(moves, draw(st.integers(1, 3)), ranks, draw(st.booleans()), draw(st.booleans()))


devices = st.builds(
    device_with,
    cube=one_of(24, 2, 1),
    vector=one_of(48, 3, 1),
    event_record_ns=one_of(0, 1000),
    task_slots=one_of(2013, 64),
    overrun_bytes=one_of(32, 0),
    ranks_per_server=one_of(8, 2),
)
options = st.fixed_dictionaries(
    {
        "device": devices,
        "streams": one_of(*StreamPolicy, StreamPolicy.AUTO),
        "memory": one_of(*MemoryPolicy, MemoryPolicy.PACKED),
        "constants": one_of(*ConstantLifetime),
        "disable_passes": st.just([]) | st.just(["all"]) | st.lists(one_of(*FUSIONS), unique=True),
    }
)


def differences(model, worked, ranks, steps, jitter=None):
    """The run, and the names of the outputs and variables in which some rank departs from NumPy."""
    runtime = npulab.Runtime(model.device, ranks)
    inputs = [{name: data[rank].astype(np.float32) for name, data in worked.inputs.items()} for rank in range(ranks)]
    run = npulab.run(runtime.load(model), inputs, steps=steps, jitter=jitter)
    return run, {
        name
        for rank in range(ranks)
        for found, wanted in ((run.rank_outputs[rank], worked.outputs), (runtime.variables(rank), worked.variables))
        for name in wanted
        if not np.array_equal(found[name], wanted[name][rank])
    }


@examples(50)
@given(recipes(steered=True), options, st.integers(1, 3), st.integers(0, 1000))
def test_any_graph_passes_its_check_and_gives_numpys_values_under_jitter(recipe, options, steps, jitter):
    worked = work_out(recipe, steps)
    model = npulab.compile(worked.graph, **options)
    run, wrong = differences(model, worked, recipe.ranks, steps, jitter)
    event("streams", min(model.counts["streams"], 5))
    event("ranks", recipe.ranks)
    event("nodes, to the nearest 20", round(model.nodes / 20) * 20)
    for name in filter(model.rewrites.get, model.rewrites):
        event("changed by", name)
    assert not wrong
    assert run.summary["violations"] == []
    assert min(run.summary["step_ns"]) >= run.summary["step_bound_ns"]
    assert model.memory["activations"] >= model.memory["activations_bound"]


@examples(15)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=2), options, st.integers(0, 1000))
def test_any_graph_of_branches_and_loops_passes_its_check_and_gives_numpys_values(variants, options, jitter):
    worked = work_out(Recipe(tuple(Move("steer", 0, 1, variant) for variant in variants), inputs=2), steps=2)
    run, wrong = differences(npulab.compile(worked.graph, **options), worked, 1, 2, jitter)
    assert (wrong, run.summary["violations"]) == (set(), [])


@examples(13)
@given(recipes(sizes=(6, 16), control_edges=False))
def test_garbage_in_any_one_kernel_reaches_a_compared_value(recipe):
    worked = work_out(recipe, steps=1)
    model = npulab.compile(worked.graph)
    for victim in (task for task in model.tasks() if isinstance(task, Kernel)):

        def spoil(kernels, task, victim=victim, bind=Kernels.__call__):
            compute = bind(kernels, task)
            noise = np.random.default_rng(kernels.rank).integers
            if task is not victim:
                return compute
            return lambda *arguments: [result + noise(1, 100, result.shape) for result in compute(*arguments)]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Kernels, "__call__", spoil)
            assert differences(model, worked, recipe.ranks, steps=1)[1], victim.name


@pytest.mark.parametrize(
    "moves",
    [
        (Move("scale", 2), Move("bucket", 0, 1), Move("bucket", 2, 1)),
        (Move("scale", 1), Move("bucket", 2, 0), Move("broadcast", 2), Move("bucket", 2, 1)),
    ],
)
def test_a_part_that_was_copied_into_one_bucket_is_copied_again_for_the_next(moves):
    worked = work_out(Recipe(moves, inputs=2, ranks=2), steps=1)
    assert not differences(npulab.compile(worked.graph), worked, ranks=2, steps=1)[1]
