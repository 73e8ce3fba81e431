"""What `npulab.sweep` returns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa

from npulab.sweeps.results.table import METADATA_KEY, Status

Row: TypeAlias = Mapping[str, Any]
TABLE, PICTURE, JOURNAL = "sweep.parquet", "sweep.png", "sweep.jsonl"
"""The files of a sweep's folder."""


class Per(StrEnum):
    STEP = "step"
    SAMPLE = "sample"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    table: pa.Table
    asked_per: Per | None = None
    reused: int = 0
    """How many rows an earlier sweep had left in the folder."""

    @cached_property
    def about(self) -> dict[str, Any]:
        """The table's `format`, `axes`, `model`, `train` and fixed `options`."""
        return dict(json.loads(self.table.schema.metadata[METADATA_KEY]))

    @cached_property
    def rows(self) -> list[Row]:
        return list(self.table.to_pylist())

    @cached_property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] != Status.OK]

    @cached_property
    def per(self) -> Per:
        """What times are ranked by. It is the sample if batches differ, as the shortest step is just the smallest."""
        samples = {row["samples"] for row in self.rows if row["status"] == Status.OK}
        if not all(samples):
            return Per.STEP
        return self.asked_per or (Per.SAMPLE if len(samples) > 1 else Per.STEP)

    def time_ns(self, row: Row) -> float:
        return float(row["step_ns"] / (row["samples"] if self.per is Per.SAMPLE else 1))

    @cached_property
    def best(self) -> list[Row]:
        """The points that ran, the fastest first."""
        ran = (row for row in self.rows if row["status"] == Status.OK)
        return sorted(ran, key=lambda row: (self.time_ns(row), row["memory_bytes"]))

    @cached_property
    def front(self) -> list[Row]:
        """The points that none beats in both time and memory, the fastest first. Of equal ones, the first stands."""
        front: list[Row] = []
        for row in self.best:
            if not front or row["memory_bytes"] < front[-1]["memory_bytes"]:
                front.append(row)
        return front

    @cached_property
    def varied(self) -> list[str]:
        """The axes that tell points apart."""
        axes: list[str] = self.about["axes"]
        return [name for name in axes if len(self.table[name].unique()) > 1] or axes

    def __repr__(self) -> str:
        return f"<Sweep of {self.about['model']!r}: {len(self.best)} of {len(self.rows)} points ran>"
