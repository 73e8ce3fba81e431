"""The commands that run a model, and the one that checks a schedule."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import npulab
from npulab.cli import flags
from npulab.cli.flags import taking
from npulab.cli.printing import print_result
from npulab.cli.progress import showing_progress
from npulab.options import CompileGroup, RunGroup, ShapeGroup, SteeringGroup, TrainingGroup
from npulab.simulator.errors import InputError, ScheduleError

if TYPE_CHECKING:
    from npulab.api.runs import Run


@taking(CompileGroup, ShapeGroup, RunGroup, SteeringGroup)
def run(
    model: flags.ModelPath, out: flags.Out, inputs: flags.Inputs = None, as_json: flags.AsJson = False, **options: Any
) -> None:
    """Compile if needed, simulate, check, write a run folder and print a summary."""
    _run_into(out, as_json, lambda: npulab.run(model, inputs, **options))


@taking(TrainingGroup, CompileGroup, RunGroup)
def train(
    model: flags.SourcePath, out: flags.Out, inputs: flags.Inputs = None, as_json: flags.AsJson = False, **options: Any
) -> None:
    """Simulate training steps on one or more ranks, check them, and write a run folder.

    --inputs holds the global batch with a `target`; --input-shape is per rank.
    """
    _run_into(out, as_json, lambda: npulab.train(model, inputs, **options))


@taking(CompileGroup, ShapeGroup)
def check(
    subjects: Annotated[
        list[str], typer.Argument(metavar="MODEL_OR_RUN", help="A run folder, a model, or a model for each rank.")
    ],
    as_json: flags.AsJson = False,
    **options: Any,
) -> None:
    """Prove that a schedule is right under every timing, or say why it is not."""
    from npulab.profiling.render.text.verdicts import describe_verdict

    if len(subjects) > 1 and any(Path(subject).is_dir() for subject in subjects):
        raise InputError("several arguments are the models of several ranks; check run folders one at a time")
    with showing_progress():
        verdict = npulab.check(subjects if len(subjects) > 1 else subjects[0], **options)
    print_result(as_json, verdict.as_json(), describe_verdict(verdict))
    raise typer.Exit(0 if verdict.passed else 1)


def _run_into(out: Path, as_json: bool, simulate: Callable[[], "Run"]) -> None:
    from npulab.profiling.checker.findings import findings_of
    from npulab.profiling.render.text.runs import describe_run
    from npulab.profiling.run.folder import require_writable

    require_writable(out)
    try:
        with showing_progress() as report:
            result = simulate()
            report(f"writing {out}")
            result.save(out)
    except ScheduleError as error:
        if as_json:
            print_result(as_json, {"violations": [each.as_json() for each in findings_of(error)]}, "")
        raise ScheduleError(f"{error}\nthe run did not end, so nothing was written to {out}") from None
    print_result(as_json, result.summary, describe_run(result, out))
    raise typer.Exit(1 if result.summary["violations"] else 0)
