"""Events and notifies inside a loaded program."""

import pytest

from npulab.simulator.engine.chip import Chip
from npulab.simulator.engine.simulation import DeadlockError, Stall
from npulab.simulator.errors import ScheduleError
from npulab.simulator.program.tasks import HOST_STREAM, Record, Signal, Wait
from tests.support.devices import device_with
from tests.support.machine import FREE_SYNC, US, kernel, load, play, spans

EVENT, NOTIFY = Signal


@pytest.mark.parametrize("signal", Signal)
@pytest.mark.parametrize("order", [list, reversed], ids=["record queued first", "wait queued first"])
def test_a_wait_stalls_until_its_record_runs(signal, order):
    streams = [kernel("a", 10), Record(signal, 0)], [Wait(signal, 0), kernel("b", 5)]
    assert spans(play(load(*order(streams)))) == {"a": (0, 10), "b": (10, 15)}


@pytest.mark.parametrize("signal", Signal)
def test_a_record_is_kept_for_a_wait_that_comes_later(signal):
    loaded = load([Record(signal, 0)], [kernel("a", 10), Wait(signal, 0), kernel("b", 5)])
    assert spans(play(loaded))["b"] == (10, 15)


@pytest.mark.parametrize(("signal", "cost"), [(EVENT, 2), (NOTIFY, 3)])
def test_the_record_bears_the_cost_and_the_wait_spans_the_stall(signal, cost):
    chip = Chip(device_with(event_record_ns=2 * US, notify_record_ns=3 * US))
    trace = play(load([kernel("a", 10), Record(signal, 0, "s")], [kernel("b", 4), Wait(signal, 0, "s")], chip=chip))
    assert spans(trace, f"{signal}_record") == {"s": (10, 10 + cost)}
    assert spans(trace, f"{signal}_wait") == {"s": (4, 10 + cost)}


@pytest.mark.parametrize("signal", Signal)
def test_one_record_releases_only_the_first_of_two_waiters(signal):
    loaded = load(
        [kernel("a", 10), Record(signal, 0)],
        [kernel("delay", 1), Wait(signal, 0, "a -> b"), kernel("b", 5)],
        [Wait(signal, 0, "a -> c"), kernel("c", 5)],
    )
    with pytest.raises(DeadlockError) as raised:
        play(loaded)
    assert raised.value.stalls == [Stall(0, 1, f"{signal} 0 (a -> b)")]


def test_two_receivers_are_served_by_two_notifies():
    loaded = load(
        [kernel("a", 10), Record(NOTIFY, 0), Record(NOTIFY, 1)],
        [Wait(NOTIFY, 0), kernel("b", 5)],
        [Wait(NOTIFY, 1), kernel("c", 5)],
    )
    assert spans(play(loaded)) == {"a": (0, 10), "b": (10, 15), "c": (10, 15)}


@pytest.mark.parametrize("signal", Signal)
def test_a_wait_clears_its_signal_so_that_the_next_step_waits_again(signal):
    loaded = load([kernel("a", 10), Record(signal, 0)], [Wait(signal, 0), kernel("b", 5)])
    assert spans(play(loaded, steps=3)) == {"a": (30, 40), "b": (40, 45)}


def test_a_second_record_on_a_notify_that_is_still_set_is_a_lost_signal():
    loaded = load([Record(NOTIFY, 7), Record(NOTIFY, 7)], [kernel("late", 5), Wait(NOTIFY, 7)])
    with pytest.raises(ScheduleError, match="lost signal: rank 0 stream 0 records notify 7, which is still set"):
        play(loaded)


def test_a_notify_links_two_devices():
    first, second = (Chip(device_with(**FREE_SYNC), rank) for rank in range(2))
    sender = load([kernel("a", 10), Record(NOTIFY, 0, rank=1)], chip=first)
    receiver = load([Wait(NOTIFY, 0), kernel("b", 5)], chip=second)
    assert spans(play(sender, receiver))["b"] == (10, 15)


def test_an_event_does_not_link_two_devices():
    first, second = (Chip(device_with(**FREE_SYNC), rank) for rank in range(2))
    with pytest.raises(ScheduleError, match="only a notify can link two devices"):
        play(load([Record(EVENT, 0, rank=1)], chip=first), load([Wait(EVENT, 0)], chip=second))


@pytest.mark.parametrize(
    ("streams", "stalled"),
    [
        ([[kernel("a"), Wait(EVENT, 0), kernel("never")]], [0]),
        ([[kernel("a")], [Wait(EVENT, 0)]], [1]),
        ([[Wait(EVENT, 0), Record(EVENT, 0)]], [0]),
        ([[Wait(EVENT, 0), Record(EVENT, 1)], [Wait(EVENT, 1), Record(EVENT, 0)], [kernel("free")]], [0, 1]),
        ([[Record(NOTIFY, 0)], [Wait(EVENT, 0)]], [1]),
    ],
    ids=["no record", "on a side stream", "record behind its wait", "cycle", "a notify of the same number"],
)
def test_a_stall_is_a_deadlock_and_never_a_short_run(streams, stalled):
    with pytest.raises(DeadlockError) as raised:
        play(load(*streams))
    assert [stall.stream for stall in raised.value.stalls] == stalled


def test_a_deadlock_lists_each_stalled_stream_and_what_it_waits_for():
    loaded = load([Wait(EVENT, 3, "a -> b"), Record(NOTIFY, 1)], collect=(Wait(NOTIFY, 1, "done"),))
    with pytest.raises(DeadlockError) as raised:
        play(loaded)
    assert [stall.stream for stall in raised.value.stalls] == [HOST_STREAM, 0]
    assert str(raised.value).splitlines() == [
        "deadlock: nothing can run",
        "  rank 0 host waits for notify 1 (done)",
        "  rank 0 stream 0 waits for event 3 (a -> b)",
    ]
