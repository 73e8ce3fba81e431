"""The calls with which a host queues work itself, one task at a time, instead of replaying a program."""

from collections.abc import Sequence
from dataclasses import dataclass

import simpy

from npulab.simulator.engine.executor import Executor
from npulab.simulator.engine.recorder import RecordedAccess, TaskRow
from npulab.simulator.engine.simulation import Process
from npulab.simulator.errors import InputError
from npulab.simulator.program.tasks import HOST_STREAM, Operand, Task

HOST_ENGINE = "host"
"""Marks the rows of the host's own work, and of the signals that it sets up on the way."""
DISPATCH, SYNCHRONIZE = "dispatch", "synchronize"
"""The op classes of the host's rows: it works, or it waits for the device."""


@dataclass(eq=False)
class _Capture:
    """All that was queued on a stream when an event was recorded there."""

    fired: simpy.Event
    time: float | None = None


@dataclass(eq=False)
class Event:
    """Unlike a program's event, a wait does not clear it, so one record releases any number of waits."""

    rank: int
    name: str
    reusable: bool
    capture: _Capture | None = None
    destroyed: bool = False

    @property
    def is_empty(self) -> bool:
        """A reusable event that was never recorded stands for no work, so waiting for it stalls nothing."""
        return self.reusable and self.capture is None

    def latest(self) -> _Capture:
        if self.capture is None:
            raise InputError(f"{self} has never been recorded")
        return self.capture

    def ms_since(self, earlier: "Event") -> float:
        start, end = earlier.latest().time, self.latest().time
        if start is None or end is None:
            raise InputError(f"events {earlier.name!r} and {self.name!r} have not both fired")
        return (end - start) / 1e6

    def __str__(self) -> str:
        return f"event {self.name!r}"


@dataclass(eq=False)
class Stream:
    id: int
    drained: simpy.Event
    destroyed: bool = False
    idle_since: float = 0

    def __str__(self) -> str:
        return f"stream {self.id}"


class Host:
    """Queueing returns at once. The methods that are generators block: a host process runs them with `yield from`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._simulation = executor.simulation
        self._env = executor.simulation.env
        self._chip = executor.loaded.chip
        self._next_stream = len(executor.loaded.program.streams)
        self.streams = [Stream(number, self._env.event().succeed()) for number in range(self._next_stream)]
        """Those that the loaded program has reserved."""
        self.step = 0

    def create_stream(self) -> Stream:
        self._chip.reserve({"streams": 1})
        self._next_stream += 1
        return Stream(self._next_stream - 1, self._env.event().succeed())

    def destroy_stream(self, stream: Stream) -> Process:
        yield from self.synchronize_stream(stream)
        stream.destroyed = True
        self._chip.release({"streams": 1})

    def create_event(self, name: str, *, reusable: bool = False) -> Event:
        self._chip.reserve({"events": 1})
        return Event(self._chip.rank, name, reusable)

    def destroy_event(self, event: Event) -> None:
        self._require_usable(event)
        event.destroyed = True
        self._chip.release({"events": 1})

    def launch(self, stream: Stream, task: Task) -> None:
        self._require_usable(stream)
        self._queue(stream, self._executor.run(stream.id, [self._executor.sites.prepare(stream.id, task)], self.step))

    def ring(self, stream: Stream, name: str, ns: int) -> Process:
        """The call that hands work to `stream`. The trace shows how long the stream had been left without any."""
        start, call = self._env.now, object()
        yield self._env.timeout(ns)
        self._log(HOST_STREAM, "notify_record", name, call, start)

        def answer() -> Process:
            yield from ()
            self._log(stream.id, "notify_wait", name, call, stream.idle_since)

        self._queue(stream, answer())

    def perform(self, tasks: Sequence[Task]) -> Process:
        sites = [self._executor.sites.prepare(HOST_STREAM, task) for task in tasks]
        yield from self._executor.run(HOST_STREAM, sites, self.step)

    def work(self, name: str, op: str, ns: int, nodes: Sequence[str], writes: Sequence[Operand]) -> Process:
        """Time that the host spends by itself."""
        start, recorder = self._env.now, self._simulation.recorder
        yield self._env.timeout(ns)
        row = TaskRow(
            self._chip.rank, HOST_STREAM, "host", name, op, HOST_ENGINE, op_class=DISPATCH, nodes=tuple(nodes)
        )
        accesses = (
            RecordedAccess.of(self._executor.loaded, operand, port, True) for port, operand in enumerate(writes)
        )
        recorder.log(recorder.declare(row, accesses), self.step, start, self._env.now)

    def record(self, stream: Stream, event: Event) -> None:
        """Replace the event's capture. Waits that were issued before keep the old one."""
        self._require_usable(stream, event)
        event.capture = capture = _Capture(self._env.event())

        def fire() -> Process:
            start = self._env.now
            yield self._env.timeout(self._chip.device.costs.event_record_ns)
            capture.fired.succeed()
            capture.time = self._env.now
            self._log(stream.id, "event_record", event.name, capture, start)

        self._queue(stream, fire())

    def wait(self, stream: Stream, event: Event) -> None:
        """Stall `stream`, and not the host, until the event's present capture fires."""
        self._require_usable(stream, event)
        if not event.is_empty:
            self._queue(stream, self._await(stream.id, event, event.latest()))

    def reset(self, stream: Stream, event: Event) -> None:
        """Clear the event when `stream` gets here. A wait that has not passed by then hangs."""
        self._require_usable(stream, event)
        capture = event.latest()

        def clear() -> Process:
            yield self._env.timeout(0)
            if capture.fired.triggered:
                capture.fired, capture.time = self._env.event(), None

        self._queue(stream, clear())

    def synchronize_stream(self, stream: Stream) -> Process:
        self._require_usable(stream)
        yield from self._simulation.stall(self._chip.rank, HOST_STREAM, stream.drained, f"{stream} to drain")

    def synchronize_event(self, event: Event) -> Process:
        self._require_usable(event)
        if not event.is_empty:
            yield from self._await(HOST_STREAM, event, event.latest())

    def _await(self, stream: int, event: Event, capture: _Capture) -> Process:
        start = self._env.now
        yield from self._simulation.stall(self._chip.rank, stream, capture.fired, event)
        self._log(stream, "event_wait", event.name, capture, start)

    def _queue(self, stream: Stream, work: Process) -> None:
        def in_turn(previous: simpy.Event) -> Process:
            yield previous
            yield from work
            stream.idle_since = self._env.now

        stream.drained = self._env.process(in_turn(stream.drained))

    def _require_usable(self, *handles: Stream | Event) -> None:
        for handle in handles:
            if handle.destroyed:
                raise InputError(f"{handle} has been destroyed")
            if isinstance(handle, Event) and handle.rank != self._chip.rank:
                raise InputError(f"{handle} belongs to rank {handle.rank}; only a notify can link two devices")

    def _log(self, stream: int, kind: str, name: str, signal: object, start: float) -> None:
        recorder = self._simulation.recorder
        doing = None if stream != HOST_STREAM else SYNCHRONIZE if kind == "event_wait" else DISPATCH
        row = TaskRow(self._chip.rank, stream, kind, name, None, HOST_ENGINE, recorder.sync_id(signal), op_class=doing)
        recorder.log(recorder.declare(row), self.step, start, self._env.now)
