"""Lets a caller watch a build, stage by stage. Watching never changes the result."""

from collections.abc import Callable
from typing import TypeAlias

Observer: TypeAlias = Callable[[str, object], None]
"""A function that is called as each stage ends, with the stage's name and its result."""


def unobserved(stage: str, result: object) -> None:
    pass
