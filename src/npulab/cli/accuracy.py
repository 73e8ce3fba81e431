"""`npulab accuracy`."""

from typing import Any

import typer

import npulab
from npulab.cli import flags
from npulab.cli.flags import taking
from npulab.cli.printing import print_result
from npulab.cli.progress import showing_progress
from npulab.options import AccuracyGroup, CompileGroup, LanguageGroup


@taking(CompileGroup, LanguageGroup, AccuracyGroup)
def accuracy(
    model: flags.SourcePath, inputs: flags.Inputs = None, as_json: flags.AsJson = False, **options: Any
) -> None:
    """Find where a precision mode departs from float32, and which nodes to keep wide.

    Here --precision is fp16 by default. The exit status is 1 if no --keep-dtype list restores the tolerance.
    """
    with showing_progress():
        found = npulab.accuracy(model, inputs, **options)
    print_result(as_json, found.as_json(), str(found))
    raise typer.Exit(0 if found.passed else 1)
