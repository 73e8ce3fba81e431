"""How a model is made to fit a device's task slots, events and notifies, and what is said when it cannot."""

from itertools import pairwise

import pytest

import npulab
from npulab.compiler.build.schedule.physical.bundles import Bundle, Ids
from npulab.compiler.build.schedule.physical.splitting import split_streams
from npulab.simulator.program.tasks import Mark, Signal, Wait
from tests.support.builds import lanes
from tests.support.devices import device_with
from tests.support.streams import ALTERNATING, SIDES, chain, compiled, ladder, run_checked, waits

BOTH = pytest.mark.parametrize("policy", ["auto", "engine"])


def sizes(bundles):
    streams, _ = split_streams([bundles], 100, Ids(), loops=False)
    return [sum(isinstance(task, Mark) for task in stream) for stream in streams]


def test_a_stream_is_cut_where_its_slots_run_out_and_one_event_links_each_pair_of_parts():
    nodes, ids = [Mark(number) for number in range(150)], Ids()
    streams, logical = split_streams([[Bundle([node]) for node in nodes]], 100, ids, loops=False)
    assert [[task for task in stream if task in nodes] for stream in streams] == [
        nodes[:73],
        nodes[73:146],
        nodes[146:],
    ]
    assert (logical, ids.used[Signal.EVENT]) == ([0, 0, 0], 2)
    for event, (earlier, later) in enumerate(pairwise(streams)):
        assert [(task.kind, task.id) for task in (earlier[-1], later[0])] == [("record", event), ("wait", event)]


@pytest.mark.parametrize(("signal", "expected"), [(Signal.EVENT, [24, 16]), (Signal.NOTIFY, [36, 4])])
def test_a_wait_stays_with_its_node_and_takes_two_slots_for_an_event_and_one_for_a_notify(signal, expected):
    assert sizes([Bundle([Mark(number)], waits=[Wait(signal, number)]) for number in range(40)]) == expected


@pytest.mark.parametrize(
    ("key", "members", "expected"),
    [
        pytest.param("together", (70, 75), [70, 30], id="with what lies between"),
        pytest.param("together", (10, 20), [73, 27], id="far from the cut"),
        pytest.param("super_kernel", range(70, 76), [70, 30], id="a super kernel"),
        pytest.param("super_kernel", range(100), [73, 27], id="a super kernel that no stream holds"),
    ],
)
def test_nodes_that_belong_together_move_together(key, members, expected):
    assert sizes([Bundle([Mark(n)], **({key: "p"} if n in members else {})) for n in range(100)]) == expected


def test_the_program_maps_each_physical_stream_to_its_logical_one():
    model = compiled(chain(100), device=device_with(task_slots=64), labels={"v[5-9]?": "late"})
    assert model.program.logical_streams == (0, 1, 0, 1)
    assert [name for part in (0, 2, 1, 3) for name in lanes(model)[part]] == [f"v{n}" for n in range(100)]


@BOTH
def test_a_node_with_more_signals_than_a_stream_holds_is_parted_from_them(policy):
    names = [f"v{n}" for n in range(70)]
    branches = [f"{name} = Add(x, x)" for name in names]
    text = "\n".join(["x = Input(type=i32[2])", *branches, f"y = Max({', '.join(names)})", "return y"])
    run_checked(compiled(text, policy, device_with(task_slots=64), labels=dict(zip(names, names, strict=True))), 2)


def test_the_baseline_recycles_ids_only_if_the_device_needs_it_and_auto_always_does():
    def ids(policy, **limits):
        model = compiled(chain(41), policy, device_with(**limits), labels=ALTERNATING)
        run_checked(model, 42)
        assert len(waits(model)) == 40
        assert set(waits(model).values()) == set(range(model.counts["events"]))
        return model.counts["events"]

    # One id for each direction: the odd stream's first wait starts before anything else has ended.
    assert (ids("engine"), ids("engine", events=39), ids("auto")) == (40, 2, 2)


def test_an_id_is_not_reused_while_its_producer_can_run_ahead():
    model = compiled(ladder(20), labels=SIDES)
    assert len({number for name, number in waits(model).items() if name.startswith("a")}) == 20


def test_the_id_of_a_link_serves_later_waits_on_its_part():
    ids = waits(compiled(chain(41), device=device_with(task_slots=64), labels=ALTERNATING))
    links = {number for name, number in ids.items() if name.startswith("stream")}
    assert links & {number for name, number in ids.items() if name.startswith("v")}


@BOTH
@pytest.mark.parametrize("queued", [False, True], ids=["launched", "queued"])
def test_recycled_ids_are_safe_from_step_to_step(policy, queued):
    labels = {"v*[147]": "p", "v*[258]": "q"}
    model = compiled(chain(90, queued), policy, device_with(task_slots=64, events=14), labels=labels)
    run_checked(model, 91, steps=4)


@BOTH
@pytest.mark.parametrize(("signal", "resource"), [("event", "events"), ("notify", "notifies")])
def test_a_producer_is_held_back_if_ids_would_otherwise_run_out(policy, signal, resource):
    model = compiled(ladder(60), policy, device_with(**{resource: 12}), labels=SIDES, signal=signal)
    assert model.counts[resource] <= 12
    run_checked(model, sum(range(62)))


@pytest.mark.parametrize(
    ("limits", "directives", "message"),
    [
        ({"streams": 1}, {"labels": ALTERNATING}, "needs 2 streams, but 910B2 has 1"),
        ({"streams": 2, "task_slots": 64}, {}, "needs 3 streams, but 910B2 has 2"),
        ({"events": 1}, {"labels": {"v1": "p"}}, "needs 2 events, but 910B2 has 1"),
        ({"notifies": 3}, {"labels": {"v1": "p"}, "signal": "notify"}, "needs 4 notifies, but 910B2 has 3"),
        ({"task_slots": 64}, {"together": {"v[1-4]?": "p"}}, "'p' together needs 67 task slots, but a stream has 64"),
    ],
)
@BOTH
def test_a_limit_that_cannot_be_met_is_reported_as_need_against_limit(policy, limits, directives, message):
    with pytest.raises(npulab.InputError, match=message):
        compiled(chain(80), policy, device_with(**limits), **directives)
