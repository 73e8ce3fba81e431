"""`npulab.diff`."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from npulab.api.runs import Run
from npulab.profiling.diff.comparison import Diff, compare
from npulab.profiling.diff.outline import Outline, outline
from npulab.profiling.diff.snapshot import read_snapshot
from npulab.profiling.quantities import BYTES, TIME, Allowance
from npulab.simulator.errors import InputError

Comparable: TypeAlias = Run | str | PathLike[str]


def diff(old: Comparable, new: Comparable, *, max_step: str | None = None, max_memory: str | None = None) -> Diff:
    """What changed between the last steps of two runs, and why. Each is a run, a run folder or a schedule snapshot.

    A limit is how much a figure may grow, such as "2%", "5us", "1MiB" or "0". The result's `passed` says if all hold.
    """
    step, memory = _allowance("--max-step", max_step, TIME), _allowance("--max-memory", max_memory, BYTES)
    return compare(_outline_of(old), _outline_of(new), step, memory)


def _allowance(flag: str, text: str | None, units: Mapping[str, float]) -> Allowance | None:
    try:
        return None if text is None else Allowance.read(text, units)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def _outline_of(subject: Comparable) -> Outline:
    if isinstance(subject, Run):
        return outline(subject)
    if not isinstance(subject, str | PathLike):
        raise InputError(f"compare runs, run folders or schedule snapshots, not a {type(subject).__name__}")
    return read_snapshot(Path(subject)) if Path(subject).is_file() else outline(Run.load(subject))
