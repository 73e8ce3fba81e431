"""Random graphs under random memory directives, against plain NumPy. `make fuzz` runs many more."""

from dataclasses import replace

from hypothesis import event, given
from hypothesis import strategies as st

import npulab
from npulab.simulator.program.tasks import DataTask, Pool, Role
from tests.support.builds import data_tasks
from tests.support.effort import examples
from tests.support.recipes import Move, work_out
from tests.test_random_graphs import differences, one_of, options, recipes

sizes = st.lists(one_of(1, 600, 5000), max_size=2)
wishes = st.fixed_dictionaries(
    {},
    optional={
        "input_pool": one_of(*Pool),
        "output_pool": one_of(*Pool),
        "input_bytes": one_of(100, 3000, 70_000),
        "output_bytes": one_of(100, 3000, 70_000),
        "workspaces": sizes,
        "appended_workspaces": sizes,
        "fixed": st.booleans(),
        "shared": st.booleans(),
    },
)


@st.composite
def crowded_recipes(draw):
    """With more of the moves whose results share bytes."""
    recipe = draw(recipes(sizes=(3, 6, 12, 24)))
    kinds, near = one_of("concat", "concat", "split", "scale", "add", "accumulate", "output"), st.integers(0, 3)
    moves = list(recipe.moves)
    for move in draw(st.lists(st.builds(Move, kinds, near, near, st.integers(0, 11)), min_size=3, max_size=16)):
        moves.insert(draw(st.integers(0, len(moves))), move)
    return replace(recipe, moves=tuple(moves))


def some_of(draw, names, most):
    return draw(st.lists(st.sampled_from(sorted(names)), max_size=most, unique=True)) if names else []


@examples(15)
@given(crowded_recipes(), options, st.integers(1, 3), st.integers(0, 1000), st.data())
def test_any_directives_pass_the_check_and_give_numpys_values_under_jitter(recipe, options, steps, jitter, data):
    worked, draw = work_out(recipe, steps), data.draw
    plain = npulab.compile(worked.graph, **options)
    working = [task for task in data_tasks(plain).values() if task.kind in ("kernel", "collective")]
    memory = {
        "in_place": draw(one_of(True, True, False)),
        "clears": draw(one_of("gathered", "separate")),
        "reuse_inputs": some_of(draw, worked.inputs, 3),
        "reuse_outputs": some_of(draw, worked.outputs, 3),
        "compare_weights": draw(st.booleans()),
        "nodes": {name: draw(wishes) for name in some_of(draw, {n for task in working for n in task.nodes}, 4)},
    }
    for model in (plain, npulab.compile(worked.graph, directives={"memory": memory}, **options)):
        run, wrong = differences(model, worked, recipe.ranks, steps, jitter)
        assert (wrong, run.summary["violations"]) == (set(), [])
        assert min(run.summary["step_ns"]) >= run.summary["step_bound_ns"]
        assert model.memory["activations"] >= model.memory["activations_bound"]
    tasks = [task for task in model.tasks() if isinstance(task, DataTask)]
    _assert_wishes_are_met(model, tasks, memory["nodes"])
    event("a joined tensor", any(read.parts for task in tasks for read in task.reads))
    event("a gathered clear", any(task.kind == "memset" and len(task.writes) > 1 for task in tasks))


def _assert_wishes_are_met(model, tasks, nodes):
    regions = model.program.regions
    for task in (task for task in tasks if task.kind == "kernel" and not task.op.startswith(("Assign", "Apply"))):
        if len(named := [nodes[name] for name in task.nodes if name in nodes]) != 1:
            continue
        (wish,) = named
        if "input_pool" in wish:
            assert {regions[read.region].pool for read in task.reads} == {wish["input_pool"]}
        if wish.get("fixed"):
            used = [regions[operand.region] for operand in (*task.reads, *task.writes, *task.workspaces)]
            assert all(region.fixed or region.role in (Role.WEIGHTS, Role.VARIABLE) for region in used)
        room = [regions[read.region].size - read.offset for read in task.reads]
        assert min(room) >= wish.get("input_bytes", 0)
