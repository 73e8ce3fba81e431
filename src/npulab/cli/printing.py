"""How a command prints its result."""

import json
from typing import Any

import typer


def print_result(as_json: bool, facts: Any, text: str) -> None:
    typer.echo(json.dumps(facts, indent=2) if as_json else text)
