"""Lets a caller watch a build, stage by stage. Watching never changes the result."""

from collections.abc import Callable
from typing import TypeAlias

Observer: TypeAlias = Callable[[str, object], None]
"""Called as each stage ends, with its name and its result."""


def unobserved(stage: str, result: object) -> None:
    pass
