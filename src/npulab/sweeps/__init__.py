"""`npulab.sweep`."""

from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import onnx

from npulab.api.options import read_options
from npulab.api.simulating import Inputs, arrays_of
from npulab.api.stopwatch import progress
from npulab.compiler.frontend.onnx import declared_inputs
from npulab.option_parsers import choose
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device
from npulab.sweeps.cluster import require_dask, simulate_on_cluster
from npulab.sweeps.grid import MAX_POINTS, Grid, read_grid
from npulab.sweeps.job import SweepJob, job_for, open_source
from npulab.sweeps.names import OPTIONS, fixed_options
from npulab.sweeps.points import Point, digest, points_of, with_files_read
from npulab.sweeps.processes import simulate_here
from npulab.sweeps.results.folder import open_journal, write_sweep
from npulab.sweeps.results.journal import Journal
from npulab.sweeps.results.result import Per, Sweep
from npulab.sweeps.results.table import Outcome, row_of, table_of


def sweep(
    model: str | PathLike[str] | onnx.ModelProto,
    grid: Grid,
    inputs: Inputs | None = None,
    *,
    train: bool = False,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    per: str | None = None,
    max_points: int = MAX_POINTS,
    **options: Any,
) -> Sweep:
    """Run, or `train`, a model at every point of `grid`, with `options` fixed. A point that fails is a row too.

    `grid` is `{"ranks": [1, 2, 4], "links.peer_gb_s": [28, 56]}`, or text as on the command line. It may name any
    option of `npulab.run` or `npulab.train`, any figure of the device, `batch` and `dim.NAME`. The folder `out`
    receives the table and the plot, and lets a sweep resume. Points run in `workers` processes, by default one for each
    core, or on the Dask cluster at `scheduler`. They are ranked by their time `per` "step" or "sample".
    """
    _require_workers_or_scheduler(workers, scheduler)
    measure = None if per is None else choose(Per, "--per", per)
    axes, given = read_grid(grid, train, max_points), fixed_options(options, train)
    if twice := [axis.name for axis in axes if axis.name in given]:
        raise InputError(f"{twice[0]} is both fixed and varied; drop one of them")
    fixed = with_files_read({"device": OPTIONS["device"].default} | given)

    progress.info("reading the model")
    source = open_source(model, read_options({"outputs": given.get("outputs")}).outputs)
    declared = declared_inputs(source.model.graph)
    arrays = None if inputs is None else arrays_of(inputs, [each.name for each in declared if each.dtype is None])
    points = points_of(axes, fixed, declared, arrays)
    job = job_for(source, arrays, training=train, timing_only=bool(fixed.get("timing_only")))
    identity = job.fingerprints() | {name: digest(value) for name, value in fixed.items()}

    with nullcontext() if out is None else closing(open_journal(Path(out), identity)) as journal:
        kept = {} if journal is None else journal.outcomes
        outcomes = {key: each for key, each in kept.items() if each.is_final}
        reused = sum(point.key in outcomes for point in points)
        pending = list({point.key: point for point in points if point.key not in outcomes}.values())
        outcomes |= _simulate(job, pending, journal, workers, scheduler) if pending else {}

    rows = [row_of(point.labels, point.samples, outcomes[point.key]) for point in points]
    about = {"model": source.name or source.model.graph.name, "train": train, "options": _as_text(given)}
    about["made_up_inputs"] = inputs is None and not fixed.get("timing_only")
    result = Sweep(table_of({axis.name: axis.kind for axis in axes}, rows, about), measure, reused)
    if out is not None:
        progress.info("writing %s", out)
        write_sweep(result, Path(out))
    return result


def _require_workers_or_scheduler(workers: int | None, scheduler: str | None) -> None:
    if workers is not None and scheduler is not None:
        raise InputError("--workers counts local processes, and a cluster has its own; drop it or --scheduler")
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, got {workers}")
    if scheduler is not None:
        if not scheduler.strip():
            raise InputError("--scheduler needs an address, as in tcp://HOST:8786")
        require_dask()


def _simulate(
    job: SweepJob, points: Sequence[Point], journal: Journal | None, workers: int | None, scheduler: str | None
) -> dict[str, Outcome]:
    outcomes = {}
    progress.info("simulated 0 of %d points", len(points))
    arriving = simulate_on_cluster(job, points, scheduler) if scheduler else simulate_here(job, points, workers)
    with closing(arriving):
        for point, outcome in arriving:
            if journal:
                journal.add(point.key, outcome)
            outcomes[point.key] = outcome
            progress.info("simulated %d of %d points", len(outcomes), len(points))
    return outcomes


def _as_text(options: Mapping[str, Any]) -> dict[str, str]:
    return {name: value.name if isinstance(value, Device) else str(value) for name, value in sorted(options.items())}
