"""A grid: its axes, and their values."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike, fspath
from typing import Any, TypeAlias

from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device
from npulab.sweeps.names import axis_named
from npulab.sweeps.values import read_values

Grid: TypeAlias = Mapping[str, Any] | Sequence[str] | str
MAX_POINTS = 10_000


@dataclass(frozen=True)
class GridAxis:
    name: str
    kind: type
    values: Sequence[Any]

    def label(self, value: Any) -> Any:
        """The value as the table holds it."""
        if value is None or self.kind is not str or isinstance(value, str):
            return value
        if isinstance(value, Device):
            return value.name
        return fspath(value) if isinstance(value, PathLike) else json.dumps(value, default=str)


def read_grid(grid: Grid, training: bool, max_points: int) -> list[GridAxis]:
    """The grid's axes. One that is named again gains values, and a repeated value counts once."""
    kinds: dict[str, type] = {}
    values: dict[str, dict[str, Any]] = {}
    for typed, given in _entries(grid):
        name, option = axis_named(typed, training)
        listed = list(islice(read_values(name, option, given), max(max_points, 0) + 1))
        if not listed:
            raise InputError(f"{name} has no values")
        if len(listed) > max_points:
            raise InputError(f"{name} alone has more than {max_points:,} values; take fewer, or raise --max-points")
        kinds[name] = option.kind
        values.setdefault(name, {}).update({repr(value): value for value in listed})
    if not values:
        raise InputError("the grid is empty; name what to vary, as in precision=keep,fp16")
    if (size := math.prod(map(len, values.values()))) > max_points:
        factors = " × ".join(f"{len(each):,} {name}" for name, each in values.items())
        raise InputError(
            f"the grid has {size:,} points ({factors}), more than {max_points:,}; take fewer, or raise --max-points"
        )
    return [GridAxis(name, kinds[name], list(each.values())) for name, each in values.items()]


def _entries(grid: Grid) -> Iterator[tuple[str, Any]]:
    if isinstance(grid, Mapping):
        yield from ((str(name), given) for name, given in grid.items())
        return
    for entry in grid.split() if isinstance(grid, str) else grid:
        name, equals, given = str(entry).partition("=")
        if not (name and equals):
            raise InputError(f"cannot read {entry!r}; write NAME=VALUES with no spaces, as in ranks=1,2,4")
        yield name, given
