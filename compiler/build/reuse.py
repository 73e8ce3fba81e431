"""Lets builds for one device share what their searches find. Like pipeline stages pose the same problems."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_found: ContextVar[dict[Hashable, Any] | None] = ContextVar("found", default=None)


@contextmanager
def reusing_searches() -> Iterator[None]:
    token = _found.set({})
    try:
        yield
    finally:
        _found.reset(token)


def reused(problem: Callable[[], Hashable], solve: Callable[[], T]) -> T:
    """`problem` must give all that the solution depends on, but for the device. So reuse changes no result."""
    if (found := _found.get()) is None:
        return solve()
    if (key := problem()) not in found:
        found[key] = solve()
    solution: T = found[key]
    return solution
