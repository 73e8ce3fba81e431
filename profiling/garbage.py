"""Keeps Python's cycle collector from scanning millions of small objects again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 100_000
"""New objects between two collections."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Its scans of a growing heap would double the time of a large check."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def collector_slowed() -> Iterator[None]:
    """For work that does leave cycles behind, as each pass does with the graph before it."""
    usual = gc.get_threshold()
    if is_ours := 0 < usual[0] < _RARELY:  # otherwise an outer call, or another thread, will put it back
        gc.set_threshold(_RARELY, *usual[1:])
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*usual)
