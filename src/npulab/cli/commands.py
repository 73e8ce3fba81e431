"""The commands."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import npulab
from npulab.cli import flags, runs, timing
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


@app.command()
@taking(compile_flags)
def compile(
    model: flags.ModelPath,
    file: Annotated[str, typer.Option("--out", "-o", metavar="FILE.npum", help="The compiled model to write.")],
    as_json: flags.AsJson = False,
    **options: Any,
) -> None:
    """Compile and check a model, and write it as one self-contained file."""
    from npulab.compiler.atomic import require_room
    from npulab.compiler.npum import require_replaceable
    from npulab.profiling.describe import describe_model, model_facts

    if file.endswith(("/", os.sep)):  # a Path would forget the slash, and write a file of the folder's name
        raise InputError(f"{file} is a folder; name the .npum file to write")
    out = Path(file)
    require_replaceable(out)
    require_room(out)
    with showing_progress() as report:
        compiled = npulab.compile(model, **options)
        report(f"writing {out}")
        compiled.save(out)
    print_result(as_json, model_facts(compiled) | {"file": str(out)}, describe_model(compiled, file=out))


@app.command()
@taking(compile_flags)
def inspect(
    subject: flags.Subject,
    tasks: Annotated[bool, typer.Option("--tasks", help="List each stream's tasks.")] = False,
    graph: Annotated[bool, typer.Option("--graph", help="Print a source model's graph, once simplified.")] = False,
    as_json: flags.AsJson = False,
    **options: Any,
) -> None:
    """Describe a model or a run folder."""
    from npulab.api.inspecting import inspect_graph, inspect_model, inspect_run

    is_run = Path(subject).is_dir()
    if is_run and (options or tasks or graph):
        raise InputError(f"{subject} is a run folder, to which only --json applies; its tasks are in tasks.parquet")
    if graph and (tasks or options.keys() - {"input_shapes", "outputs"}):
        raise InputError("--graph stops before the model is built, so only --input-shape and --outputs apply to it")
    with showing_progress():
        if is_run:
            facts, text = inspect_run(Path(subject))
        elif graph:
            facts, text = inspect_graph(subject, **options)
        else:
            facts, text = inspect_model(subject, tasks, **options)
    print_result(as_json, facts, text)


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
