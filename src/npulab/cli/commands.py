"""The commands."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import npulab
from npulab.cli import flags, models, runs, timing
from npulab.cli.accuracy import accuracy
from npulab.cli.flags import compile_flags, run_flags, taking, training_flags
from npulab.cli.printing import print_result
from npulab.cli.progress import showing_progress
from npulab.simulator.errors import InputError

if TYPE_CHECKING:
    from npulab.profiling.run import Run

app = typer.Typer(
    help="Compile a model for an Ascend-like NPU, run it on a simulated device, and check its schedule.",
    epilog="Exit status: 0 on success, 1 if a check fails, 2 on bad input or usage.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"npulab {version('npulab')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
@taking(compile_flags, run_flags)
def run(
    model: flags.ModelPath, out: flags.Out, inputs: flags.Inputs = None, as_json: flags.AsJson = False, **options: Any
) -> None:
    """Compile if needed, simulate, check, write a run folder and print a summary."""
    _run_into(out, as_json, lambda: npulab.run(model, inputs, **options))


@app.command()
@taking(training_flags, compile_flags, run_flags)
def train(
    model: flags.ModelPath, out: flags.Out, inputs: flags.Inputs = None, as_json: flags.AsJson = False, **options: Any
) -> None:
    """Simulate training steps on one or more ranks, check them, and write a run folder.

    --inputs holds the global batch with a `target`; --input-shape is per rank.
    """
    _run_into(out, as_json, lambda: npulab.train(model, inputs, **options))


for _command in (models.compile, models.inspect):
    app.command()(_command)


@app.command()
@taking(compile_flags)
def check(
    subjects: Annotated[
        list[str], typer.Argument(metavar="MODEL_OR_RUN...", help="A run folder, a model, or a model for each rank.")
    ],
    as_json: flags.AsJson = False,
    **options: Any,
) -> None:
    """Prove that a schedule is right under every timing, or say why it is not."""
    from npulab.profiling.describe import describe_verdict

    if len(subjects) > 1 and any(Path(subject).is_dir() for subject in subjects):
        raise InputError("several arguments are the models of several ranks; check run folders one at a time")
    with showing_progress():
        verdict = npulab.check(subjects if len(subjects) > 1 else subjects[0], **options)
    print_result(as_json, verdict.as_json(), describe_verdict(verdict))
    raise typer.Exit(0 if verdict.passed else 1)


for _command in (runs.report, runs.export, runs.diff, accuracy, timing.devices, timing.predict, timing.calibrate):
    app.command()(_command)


def _run_into(out: Path, as_json: bool, simulate: Callable[[], "Run"]) -> None:
    from npulab.compiler.atomic import require_room
    from npulab.profiling.describe import describe_run
    from npulab.profiling.folder import require_writable

    require_writable(out)
    require_room(out)
    with showing_progress() as report:
        result = simulate()
        report(f"writing {out}")
        result.save(out)
    print_result(as_json, result.summary, describe_run(result, out))
    raise typer.Exit(1 if result.summary["violations"] else 0)
