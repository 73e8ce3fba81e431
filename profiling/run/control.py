"""The way that a run went through its branches and loops, read from the labels that it passed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.program.tasks import ControlPoint
from npulab.simulator.trace.rows import task_rows
from npulab.simulator.units import counted


@dataclass(frozen=True)
class Course:
    """How often a branch or loop ran each of its bodies, by slot."""

    node: str
    runs: tuple[tuple[str, int], ...]

    @property
    def is_loop(self) -> bool:
        return "cond" in dict(self.runs)

    def __str__(self) -> str:
        if self.is_loop:
            return counted(dict(self.runs).get("body", 0), "trip")
        return " and ".join(slot + (f" × {count}" if count > 1 else "") for slot, count in self.runs)


@dataclass
class Passage:
    """One time through a branch or loop."""

    node: str
    start: int
    end: int
    runs: Counter[str] = field(default_factory=Counter)

    @property
    def course(self) -> Course:
        return Course(self.node, tuple(sorted(self.runs.items())))


def passages(tasks: pa.Table) -> list[Passage]:
    """The passages through branches and loops in one rank's `tasks`, by start. An outer one precedes an inner."""
    labels = tasks.filter(pc.field("kind") == "label").sort_by("task")
    found: list[Passage] = []
    entered: defaultdict[int, list[Passage]] = defaultdict(list)
    for label in task_rows(labels):
        inside = entered[label.stream]
        if label.point == ControlPoint.ENTER:
            found.append(Passage(str(label.control), label.end_ns, label.end_ns))
            inside.append(found[-1])
        elif inside and label.point == ControlPoint.BODY:
            inside[-1].runs[str(label.slot)] += 1
        elif inside and label.point == ControlPoint.EXIT:
            inside.pop().end = label.end_ns
    return sorted(found, key=lambda passage: (passage.start, -passage.end))


def courses(passed: Iterable[Passage]) -> tuple[Course, ...]:
    """For each node, the sum of its passages."""
    runs: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for passage in passed:
        runs[passage.node] += passage.runs
    return tuple(Course(node, tuple(sorted(own.items()))) for node, own in runs.items())


def has_control_flow(tasks: pa.Table) -> bool:
    return bool(pc.any(pc.equal(tasks["kind"], "jump")).as_py())


def most_tasks_in_a_step(tasks: pa.Table) -> int:
    """The most tasks that one rank runs in a step. With a loop, that is more than the model has."""
    counts: Sequence[int] = tasks.group_by(["rank", "step"]).aggregate([("task", "count")])["task_count"].to_pylist()
    return max(counts, default=1)
