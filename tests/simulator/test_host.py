"""Streams and events as a host program uses them, one call at a time."""

import pytest

from npulab.simulator.engine.chip import Chip
from npulab.simulator.engine.executor import Executor
from npulab.simulator.engine.host import Host
from npulab.simulator.engine.simulation import DeadlockError, Simulation, Stall
from npulab.simulator.errors import InputError
from tests.support.devices import device_with
from tests.support.machine import FREE_SYNC, US, kernel, load, spans, stated_costs


class Bench:
    def __init__(self, rank=0, **figures):
        self.simulation = Simulation([rank])
        self.loaded = load(chip=Chip(device_with(**FREE_SYNC | figures), rank))
        self.host = Host(Executor(self.simulation, self.loaded))

    def streams(self, count):
        return [self.host.create_stream() for _ in range(count)]

    def block_on(self, call):
        """The time, in microseconds, at which a blocking call returns."""
        self.simulation.env.run(self.simulation.env.process(call))
        return self.simulation.env.now / US

    def finish(self):
        self.simulation.run()
        return spans(self.simulation.recorder.trace([self.loaded]))


@pytest.fixture(autouse=True)
def _stated_costs():
    with stated_costs():
        yield


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def host(bench):
    return bench.host


def test_launching_only_queues_and_synchronizing_waits_for_that_stream_alone(bench, host):
    stream, other = bench.streams(2)
    host.launch(stream, kernel("a", 10))
    host.launch(stream, kernel("b", 5))
    host.launch(other, kernel("c", 40))
    assert bench.simulation.env.now == 0
    assert bench.block_on(host.synchronize_stream(stream)) == 15
    assert bench.finish() == {"a": (0, 10), "b": (10, 15), "c": (0, 40)}


def test_destroying_a_stream_waits_for_its_tasks(bench, host):
    stream = host.create_stream()
    host.launch(stream, kernel("a", 10))
    assert bench.block_on(host.destroy_stream(stream)) == 10


def test_no_more_streams_exist_at_once_than_the_device_has():
    bench = Bench(streams=2)
    first, _ = bench.streams(2)
    with pytest.raises(InputError, match="needs 3 streams, but 910B2 has 2"):
        bench.host.create_stream()
    bench.block_on(bench.host.destroy_stream(first))
    assert bench.host.create_stream().id == 2


def test_no_more_events_exist_at_once_than_the_device_has():
    host = Bench(events=1).host
    event = host.create_event("e")
    with pytest.raises(InputError, match="needs 2 events, but 910B2 has 1"):
        host.create_event("f")
    host.destroy_event(event)
    assert host.create_event("f").name == "f"


@pytest.mark.parametrize(
    "use",
    [
        lambda bench, stream, event: bench.host.launch(stream, kernel("a")),
        lambda bench, stream, event: bench.host.record(stream, event),
        lambda bench, stream, event: bench.host.wait(stream, event),
        lambda bench, stream, event: bench.block_on(bench.host.destroy_stream(stream)),
    ],
    ids=["launch", "record", "wait", "destroy"],
)
def test_a_destroyed_stream_cannot_be_used(bench, host, use):
    stream, event = host.create_stream(), host.create_event("e", reusable=True)
    bench.block_on(host.destroy_stream(stream))
    with pytest.raises(InputError, match="stream 0 has been destroyed"):
        use(bench, stream, event)


@pytest.mark.parametrize("use", [Host.record, Host.wait, Host.reset, lambda host, _, event: host.destroy_event(event)])
def test_a_destroyed_event_cannot_be_used(host, use):
    stream, event = host.create_stream(), host.create_event("e")
    host.record(stream, event)
    host.destroy_event(event)
    with pytest.raises(InputError, match="event 'e' has been destroyed"):
        use(host, stream, event)


def test_one_record_releases_every_waiter(bench, host):
    source, *waiters = bench.streams(3)
    event = host.create_event("e")
    host.launch(source, kernel("a", 10))
    host.record(source, event)
    for stream, name in zip(waiters, "bc", strict=True):
        host.wait(stream, event)
        host.launch(stream, kernel(name, 5))
    assert bench.finish() == {"a": (0, 10), "b": (10, 15), "c": (10, 15)}


def test_recording_again_affects_only_the_waits_issued_afterwards(bench, host):
    source, early, late = bench.streams(3)
    event = host.create_event("e")
    for producer, stream, consumer in (("a", early, "after a"), ("b", late, "after b")):
        host.launch(source, kernel(producer, 10))
        host.record(source, event)
        host.wait(stream, event)
        host.launch(stream, kernel(consumer, 1))
    times = bench.finish()
    assert (times["after a"], times["after b"]) == ((10, 11), (20, 21))


def test_the_host_can_block_on_an_event_and_read_the_time_between_two(bench, host):
    stream, start, end = host.create_stream(), host.create_event("start"), host.create_event("end")
    host.launch(stream, kernel("before", 7))
    host.record(stream, start)
    host.launch(stream, kernel("timed", 250))
    host.record(stream, end)
    host.launch(stream, kernel("after", 100))
    with pytest.raises(InputError, match="have not both fired"):
        end.ms_since(start)
    assert bench.block_on(host.synchronize_event(end)) == 257
    assert end.ms_since(start) == 0.25


def test_a_waiter_that_arrives_after_another_has_reset_the_event_hangs(bench, host):
    source, quick, slow = bench.streams(3)
    event = host.create_event("e")
    host.record(source, event)
    host.wait(quick, event)
    host.reset(quick, event)
    host.launch(slow, kernel("delay", 5))
    host.wait(slow, event)
    with pytest.raises(DeadlockError) as raised:
        bench.finish()
    assert raised.value.stalls == [Stall(0, slow.id, "event 'e'")]


def test_a_reset_takes_effect_only_when_its_stream_reaches_it(bench, host):
    source, waiter = bench.streams(2)
    event = host.create_event("e")
    host.record(source, event)
    host.launch(source, kernel("long", 10))
    host.reset(source, event)
    host.launch(waiter, kernel("short", 5))
    host.wait(waiter, event)
    host.launch(waiter, kernel("released", 1))
    assert bench.finish()["released"] == (5, 6)


def test_waiting_for_an_ordinary_event_that_was_never_recorded_fails(host):
    with pytest.raises(InputError, match="'e' has never been recorded"):
        host.wait(host.create_stream(), host.create_event("e"))


def test_a_reusable_event_that_was_never_recorded_holds_up_neither_a_stream_nor_the_host(bench, host):
    stream, event = host.create_stream(), host.create_event("e", reusable=True)
    host.wait(stream, event)
    host.launch(stream, kernel("a", 5))
    assert bench.block_on(host.synchronize_event(event)) == 0
    assert bench.finish() == {"a": (0, 5)}


@pytest.mark.parametrize("use", [Host.record, Host.wait, Host.reset])
def test_an_event_works_within_one_device(host, use):
    foreign = Bench(rank=1).host.create_event("e", reusable=True)
    with pytest.raises(InputError, match="belongs to rank 1; only a notify can link two devices"):
        use(host, host.create_stream(), foreign)
