"""A run's last step with all that is accidental left out: task and event numbers, start times, stream numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from npulab.compiler.model import MemoryUse
from npulab.profiling.analysis.history import Cause, History, Task
from npulab.profiling.analysis.path import critical_paths
from npulab.profiling.run import Run
from npulab.profiling.selection import select

OVERHEADS = (Cause.EVENT, Cause.HOST, Cause.INPUT, Cause.PEER)


@dataclass(frozen=True)
class Entry:
    name: str
    op: str
    type: str
    engine: str
    solo_ns: int
    waits: tuple[str, ...] = ()
    """The work on other streams that it waits for."""
    critical: bool = False


@dataclass(frozen=True)
class Schedule:
    ranks: tuple[int, ...]
    streams: tuple[tuple[Entry, ...], ...]
    """In the order in which they start to work."""


@dataclass(frozen=True)
class Figures:
    model: str
    device: str
    options: str
    violations: int
    streams: int
    events: int
    step_ns: int
    overlap_ns: int
    """How much longer the slowest rank's work would take end to end."""
    hidden_ns: int
    exposed_ns: int
    overhead_ns: Mapping[Cause, int]
    """The time on the critical path that is not work."""
    memory: MemoryUse


@dataclass(frozen=True)
class Outline:
    figures: Figures
    schedules: tuple[Schedule, ...]
    """Ranks that run the same tasks share one."""


def outline(run: Run) -> Outline:
    summary, everything = run.summary, select(run)
    history = History(run.tasks, everything.steps[-1:])
    (path,) = critical_paths(history, run.steps)
    step, overheads = path.step, path.overheads
    streams: dict[int, list[list[Task]]] = {}
    for (rank, _), tasks in history.streams.items():
        streams.setdefault(rank, []).append(tasks)

    alike: dict[tuple[tuple[Entry, ...], ...], list[int]] = {}
    for rank in everything.ranks:
        alike.setdefault(_entries(history, streams[everything.stand_in(rank)]), []).append(rank)
    critical = {(segment.task.rank, segment.task.name) for segment in path.work}
    figures = Figures(
        model=summary["model"],
        device=summary["device"],
        options=" ".join(f"--{option} {policy}" for option, policy in summary["policies"].items()),
        violations=len(summary["violations"]),
        streams=summary["counts"]["streams"],
        events=summary["counts"]["events"],
        step_ns=step["iteration_ns"],
        overlap_ns=_overlap([task for tasks in streams[step["rank"]] for task in tasks if task.is_work]),
        hidden_ns=step["hidden_ns"],
        exposed_ns=step["exposed_ns"],
        overhead_ns={cause: overheads[cause] for cause in OVERHEADS},
        memory=summary["memory"],
    )
    return Outline(figures, tuple(_schedule(ranks, entries, critical) for entries, ranks in alike.items()))


def _entries(history: History, streams: Sequence[Sequence[Task]]) -> tuple[tuple[Entry, ...], ...]:
    firsts = [(first, tasks) for tasks in streams if (first := next((task for task in tasks if task.is_work), None))]
    firsts.sort(key=lambda pair: (pair[0].start_ns, pair[0].name))
    return tuple(tuple(_stream(history, tasks)) for _, tasks in firsts)


def _stream(history: History, tasks: Sequence[Task]) -> Iterator[Entry]:
    waits: set[str] = set()
    for task in tasks:
        if task.is_work:
            type = next(iter(task.output_types or task.input_types or ()), "")
            solo = task.solo_ns or task.duration
            yield Entry(task.name, task.op or task.kind, type, task.engine or "", solo, tuple(sorted(waits)))
            waits = set()
        elif task.group is None and (record := history.record_of.get(task)) and record in history.last_work:
            waits.add(history.last_work[record].name)


def _schedule(ranks: list[int], streams: Sequence[Sequence[Entry]], critical: set[tuple[int, str]]) -> Schedule:
    members = set(ranks)
    names = {name for rank, name in critical if rank in members}
    marked = (tuple(replace(entry, critical=entry.name in names) for entry in stream) for stream in streams)
    return Schedule(tuple(ranks), tuple(marked))


def _overlap(work: Sequence[Task]) -> int:
    overlap = busy_until = 0
    for task in sorted(work, key=lambda task: task.start_ns):
        overlap += max(0, min(busy_until, task.end_ns) - task.start_ns)
        busy_until = max(busy_until, task.end_ns)
    return overlap
