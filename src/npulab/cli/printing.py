"""How a command prints its result."""

import json
import os
import sys
from typing import Any

import typer

from npulab.simulator.errors import printable


def print_result(as_json: bool, facts: Any, text: str) -> None:
    """Print the facts as JSON, or else the text. A pipe that closes early leaves the exit status as it is."""
    try:
        typer.echo(json.dumps(facts, indent=2) if as_json else printable(text))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush would fail too
