"""Jumps within a stream, and streams that wake others."""

import pytest

from npulab.simulator.errors import InputError, ScheduleError
from npulab.simulator.program.tasks import Activate, Jump, Label
from tests.support.machine import STATE, cell, kernel, kernels_run, load, play, spans

VALUE = cell(0, region=STATE)
NO_ARITHMETIC = dict.fromkeys(["a", "b", "c"], tuple)


def holding(loaded, value):
    loaded.view(VALUE)[...] = value
    return loaded


@pytest.mark.parametrize(("index", "branch"), [(0, "a"), (1, "b"), (2, "c"), (3, "c"), (-2, "c")])
def test_a_device_value_chooses_the_label_and_the_last_is_the_default(index, branch):
    branches = [task for label, name in enumerate("abc") for task in (Label(label), kernel(name), Jump((9,)))]
    loaded = holding(load([Jump((0, 1, 2), VALUE), *branches, Label(9)]), index)
    assert kernels_run(play(loaded, arithmetic=NO_ARITHMETIC)) == [branch]


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_a_backward_jump_loops_until_its_counter_runs_out(trips):
    count_down = kernel("count down", reads=(VALUE,), writes=(VALUE,), in_place=(0,))
    loaded = holding(load([Label(0), Jump((2, 1), VALUE), Label(1), count_down, Jump((0,)), Label(2)]), trips)
    assert kernels_run(play(loaded, arithmetic={"count down": lambda n: [n - 1]})) == ["count down"] * trips


def test_a_loop_that_never_ends_is_stopped():
    loaded = holding(load([Label(0), Jump((1, 0), VALUE, "spin", loop=True), Label(1)]), 1)
    with pytest.raises(InputError, match="the loop 'spin' has not ended after 10,000 trips"):
        play(loaded, arithmetic=NO_ARITHMETIC)


def test_a_jump_cannot_leave_its_stream():
    with pytest.raises(ScheduleError, match="label 4, which is not on its stream"):
        play(load([Jump((4,))], [Label(4)]))


def test_a_timing_only_run_stops_at_a_branch_and_names_the_value():
    with pytest.raises(InputError, match="needs the value of 'at 0'"):
        play(load([Jump((0,), VALUE), Label(0)]))


def test_a_dormant_stream_starts_when_it_is_activated_and_the_step_waits_for_it():
    loaded = load([kernel("a", 10), Activate(1)], [kernel("b", 5)], [kernel("never")], dormant=(1, 2))
    assert spans(play(loaded, steps=2)) == {"a": (15, 25), "b": (25, 30)}


def test_a_stream_that_has_ended_can_be_woken_again():
    loaded = load([Activate(1), kernel("a", 10), Activate(1)], [kernel("b", 5)], dormant=(1,))
    assert kernels_run(play(loaded)) == ["b", "a", "b"]


@pytest.mark.parametrize(
    ("streams", "dormant", "message"),
    [
        ([[Activate(1), Activate(1)], [kernel("a")]], (1,), "lost signal: .* stream 1, which is still running"),
        ([[Activate(1)], [Activate(1)]], (1,), "stream 1 activates stream 1, which is still running"),
        ([[kernel("a"), Activate(1)], []], (), "activates stream 1, which is not a dormant stream"),
        ([[Activate(5)]], (), "activates stream 5, which is not a dormant stream"),
    ],
    ids=["running", "itself", "started with the model", "absent"],
)
def test_only_a_sleeping_stream_can_be_activated(streams, dormant, message):
    with pytest.raises(ScheduleError, match=message):
        play(load(*streams, dormant=dormant))
