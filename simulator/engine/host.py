"""The calls with which a host queues work itself, one task at a time, instead of replaying a program."""

from collections.abc import Sequence
from dataclasses import dataclass

import simpy

from npulab.simulator.engine.executor import Executor
from npulab.simulator.engine.recorder import RecordedAccess, TaskRow
from npulab.simulator.engine.simulation import Process
from npulab.simulator.program.tasks import HOST_STREAM, Operand, Task

HOST_ENGINE = "host"
"""Marks the rows of the host's own work, and of the signals that it sets up on the way."""
DISPATCH, SYNCHRONIZE = "dispatch", "synchronize"
"""The op classes of the host's rows: it works, or it waits for the device."""


@dataclass(eq=False)
class Event:
    """A point on a stream, which fires when all that was queued there before it has ended."""

    name: str
    fired: simpy.Event

    def __str__(self) -> str:
        return f"event {self.name!r}"


@dataclass(eq=False)
class _Stream:
    drained: simpy.Event
    idle_since: float = 0


class Host:
    """Queueing returns at once. The methods that are generators block: a host process runs them with `yield from`."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._simulation = executor.simulation
        self._env = executor.simulation.env
        self._chip = executor.loaded.chip
        self._streams = [_Stream(self._env.event().succeed()) for _ in executor.loaded.program.streams]
        self.step = 0

    def launch(self, stream: int, task: Task) -> None:
        self._queue(stream, self._executor.run(stream, [self._executor.sites.prepare(stream, task)], self.step))

    def ring(self, stream: int, name: str, ns: int) -> Process:
        """The call that hands work to `stream`. The trace shows how long the stream had been left without any."""
        start, call = self._env.now, object()
        yield self._env.timeout(ns)
        self._log(HOST_STREAM, "notify_record", name, call, start)

        def answer() -> Process:
            yield from ()
            self._log(stream, "notify_wait", name, call, self._streams[stream].idle_since)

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

    def record(self, stream: int, name: str) -> Event:
        event = Event(name, self._env.event())

        def fire() -> Process:
            start = self._env.now
            yield self._env.timeout(self._chip.device.costs.event_record_ns)
            event.fired.succeed()
            self._log(stream, "event_record", name, event, start)

        self._queue(stream, fire())
        return event

    def wait(self, stream: int, event: Event) -> None:
        """Stall `stream`, and not the host, until the event fires."""
        self._queue(stream, self._await(stream, event))

    def synchronize(self, event: Event) -> Process:
        return self._await(HOST_STREAM, event)

    def _await(self, stream: int, event: Event) -> Process:
        start = self._env.now
        yield from self._simulation.stall(self._chip.rank, stream, event.fired, event)
        self._log(stream, "event_wait", event.name, event, start)

    def _queue(self, stream: int, work: Process) -> None:
        state = self._streams[stream]

        def in_turn(previous: simpy.Event) -> Process:
            yield previous
            yield from work
            state.idle_since = self._env.now

        state.drained = self._env.process(in_turn(state.drained))

    def _log(self, stream: int, kind: str, name: str, signal: object, start: float) -> None:
        recorder = self._simulation.recorder
        doing = None if stream != HOST_STREAM else SYNCHRONIZE if kind == "event_wait" else DISPATCH
        row = TaskRow(self._chip.rank, stream, kind, name, None, HOST_ENGINE, recorder.sync_id(signal), op_class=doing)
        recorder.log(recorder.declare(row), self.step, start, self._env.now)
