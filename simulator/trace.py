"""The tables that describe a run. They hold all order, so that a reader needs nothing else."""

from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.hardware.device import Device

ENTRY = "/enter"
"""Follows a node's name on its first label. A body's label has `/SLOT` there, and the last label nothing."""

_INT, _SMALL, _TEXT = pa.int64(), pa.int32(), pa.string()

# fmt: off
SCHEMAS = {
    "tasks": pa.schema({
        "task": _INT, "rank": _SMALL, "step": _SMALL, "stream": _SMALL, "kind": _TEXT, "name": _TEXT, "op": _TEXT,
        "engine": _TEXT, "sync_id": _INT, "log_id": _SMALL, "start_ns": _INT, "end_ns": _INT,
        "op_class": _TEXT, "cores": _SMALL, "nodes": pa.list_(_TEXT),
        "group": _SMALL, "sequence": _SMALL, "signature": _TEXT,
        "input_types": pa.list_(_TEXT), "output_types": pa.list_(_TEXT),
        "solo_ns": _INT, "memory_ns": _INT, "link_ns": _INT,
    }),
    "accesses": pa.schema({
        "task": _INT, "pool": _TEXT, "address": _INT, "size": _INT, "write": pa.bool_(), "tensor": _TEXT,
        "in_place": pa.bool_(), "port": _SMALL,
    }),
    "ranks": pa.schema({"rank": _SMALL, "simulated_as": _SMALL}),
    "regions": pa.schema({"rank": _SMALL, "pool": _TEXT, "address": _INT, "size": _INT, "role": _TEXT, "name": _TEXT}),
    "preloaded": pa.schema({"rank": _SMALL, "pool": _TEXT, "address": _INT, "size": _INT, "tensor": _TEXT}),
    "edges": pa.schema({"rank": _SMALL, "before": _TEXT, "after": _TEXT}),
    "groups": pa.schema({"group": _SMALL, "rank": _SMALL}),
}
# fmt: on


@dataclass(frozen=True)
class Trace:
    """`docs/reference/formats.md` describes each table. A trace from another tool may lack all but the first two."""

    tasks: pa.Table
    accesses: pa.Table
    ranks: pa.Table | None = None
    regions: pa.Table | None = None
    preloaded: pa.Table | None = None
    edges: pa.Table | None = None
    groups: pa.Table | None = None
    device: Device | None = field(default=None, repr=False)

    @cached_property
    def stand_ins(self) -> dict[int, int]:
        """For each rank that the trace lists, the rank whose rows stand for it."""
        if self.ranks is None:
            return {}
        return dict(zip(self.ranks["rank"].to_pylist(), self.ranks["simulated_as"].to_pylist(), strict=True))


def last_step(table: pa.Table) -> pa.Table:
    return table.filter(pc.field("step") == pc.max(table["step"]))


def on_device(tasks: pa.Table) -> pa.Table:
    return tasks.filter(pc.field("stream") >= 0)
