"""Random graphs with random `[streams]` directives, on devices that are short of slots and signals."""

from fnmatch import fnmatchcase

from hypothesis import assume, event, given
from hypothesis import strategies as st

import npulab
from npulab.simulator.program.tasks import DataTask, Signal, Wait
from tests.support.builds import data_tasks, unoptimised
from tests.support.devices import device_with
from tests.support.effort import examples
from tests.support.recipes import work_out
from tests.test_random_graphs import differences, one_of, recipes

tight_devices = st.builds(
    device_with,
    cube=one_of(24, 2),
    vector=one_of(48, 3),
    event_record_ns=one_of(0, 100, 1000),
    task_slots=one_of(2013, 64),
    events=one_of(65536, 24, 12),
    notifies=one_of(8192, 40),
)


@st.composite
def directives(draw, names, policy):
    """Each pattern takes the nodes whose names hold one digit."""
    patterns = [f"*{digit}*" for digit in range(10) if any(str(digit) in name for name in names)]

    def table(values, most=4):
        return draw(st.dictionaries(one_of(*patterns), values, max_size=most)) if patterns else {}

    signals, keys = one_of("event", "notify"), one_of(*"pqr")
    return {
        "labels": table(keys, most=6 * (policy != "single")),
        "groups": table(keys, most=2),
        "attached": table(st.fixed_dictionaries({"key": keys, "signal": signals}), most=2),
        "with_producer": list(table(keys, most=1)),
        "force_attach": list(table(keys, most=1)),
        "together": dict.fromkeys(draw(st.lists(one_of(*names), max_size=2)), "p"),
        "super_kernels": table(keys),
        "unsupported": draw(one_of("cut", "bypass")),
        "signal": draw(signals),
        "max_streams": draw(one_of(64, 2)),
        "per_engine": {engine: draw(st.integers(1, 3)) for engine in ("ai_core", "cpu", "copies")},
        "overlap_all_reduce": draw(st.booleans()),
    }


def build_or_refuse(graph, **options):
    """None if the device is too small, which must be said as need against limit."""
    try:
        return unoptimised(graph, **options)
    except npulab.InputError as error:
        if not fnmatchcase(str(error), "* needs *, but * has *"):
            raise
    return None


@examples(25)
@given(recipes(), tight_devices, one_of("auto", "auto", "engine", "single"), st.integers(1, 3), st.data())
def test_any_directives_give_a_model_that_passes_its_check_and_gives_numpys_values(recipe, device, policy, steps, data):
    worked = work_out(recipe, steps)
    names = sorted(data_tasks(unoptimised(worked.graph, streams="single")))
    assume(names)
    wishes = data.draw(directives(names, policy))
    model = build_or_refuse(worked.graph, device=device, streams=policy, directives={"streams": wishes})
    event("refused", model is None)
    assume(model)
    program = model.program
    run, wrong = differences(model, worked, recipe.ranks, steps, jitter=data.draw(st.integers(0, 1000)))
    assert not wrong
    assert run.summary["violations"] == []
    awaited = sum(isinstance(task, Wait) and task.signal is Signal.EVENT for task in model.tasks())
    event("recycled", awaited > program.events)
    event("split", len(set(program.logical_streams)) < len(program.streams))

    streams_of = {}
    for logical, tasks in zip(program.logical_streams, program.streams, strict=True):
        for task in (task for task in tasks if isinstance(task, DataTask)):
            own = (task.name, *task.nodes)
            labels = (label for key, label in wishes["labels"].items() if any(fnmatchcase(name, key) for name in own))
            streams_of.setdefault(next(labels, None), set()).add(logical)
    labelled = [streams for label, streams in streams_of.items() if label]
    assert all(len(streams) == 1 for streams in labelled)
    assert len(set().union(*labelled)) == len(labelled)


@examples(5)
@given(recipes(sizes=(6, 12, 24)), one_of(0, 100, 1000))
def test_auto_is_no_slower_than_the_baselines_and_more_effort_is_no_slower_than_less(recipe, event_ns):
    graph, device = work_out(recipe, steps=1).graph, device_with(event_record_ns=event_ns)

    def step_ns(**options):
        return npulab.run(unoptimised(graph, device=device, **options), timing_only=True).summary["step_ns"][0]

    none, some, more = (step_ns(effort=effort) for effort in (0, 1, 3))
    assert more <= some <= none <= 1.01 * min(step_ns(streams="engine"), step_ns(streams="single"))
