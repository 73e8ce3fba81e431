"""Watches a build: how long each stage takes, and on request, what it leaves."""

import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from npulab.api.stopwatch import progress
from npulab.compiler.atomic import FileKind, require_folder, signed, writing
from npulab.compiler.build import Resources
from npulab.compiler.build.events import Schedule
from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.graph import Graph
from npulab.compiler.model import Model
from npulab.profiling.describe.tasks import task_listing

_HEADING = "# npulab dump after "
_DUMP = FileKind("dump", signed(_HEADING))


class Stages:
    """An observer of builds. With a `folder`, it writes the graph there after each stage."""

    def __init__(self, folder: Path | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self._folder, self._numbers = folder, count()
        self._graph: Graph | None = None
        if folder:
            _clear(folder)
        self._started = time.perf_counter()

    def __call__(self, stage: str, result: object) -> None:
        """Gears pass through the same stages in turn. Their times add up, and each gets its own files."""
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - self._started, 4)
        number = next(self._numbers)
        progress.info("compiling: %s done", stage)
        self._graph = result if isinstance(result, Graph) else self._graph
        if self._folder and self._graph and result is not None:
            # Decisions are no part of the graph, so they follow it as comments, and the file still parses.
            lines = [_HEADING + stage, str(self._graph), *(f"# {line}" for line in _decisions(result))]
            file = self._folder / f"{number:02}-{stage}.txt"
            with writing(file) as draft:
                draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
        self._started = time.perf_counter()


def _clear(folder: Path) -> None:
    """An earlier build may have had other stages."""
    require_folder(folder, "dumps")
    earlier = list(folder.glob("[0-9][0-9]*-*.txt"))
    for file in earlier:
        _DUMP.require_writable(file)
    for file in earlier:
        file.unlink()


def _decisions(result: object) -> Iterator[str]:
    match result:
        case Jobs():
            yield from (f"{job.name!r}: {job.demand.engine}, {job.demand.duration} ns alone" for job in result.order)
        case Schedule():
            for entry in result.plan.order:
                waits = "".join(f", waits for {other.name!r}" for other in result.waits[entry])
                if isinstance(entry, Job):
                    yield f"{entry.name!r}: stream {result.plan.stream[entry]}{waits}"
        case Resources(jobs=jobs, memory=memory):
            for operand in (memory.operand(value) for job in jobs.order for value in job.node.outputs):
                region = memory.regions[operand.region]
                yield f"{operand.tensor!r}: {operand.type.nbytes} bytes at {region.pool}:{region.role}+{operand.offset}"
        case Model():
            yield from (f"{stream}: {line}" for stream, lines in task_listing(result).items() for line in lines)
