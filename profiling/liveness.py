"""How many bytes hold a live tensor over time: from the start of its write to the end of its last read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.tensors import Array


@dataclass(frozen=True)
class Curve:
    """`levels[i]` bytes are live from `times[i]` on."""

    times: Array
    levels: Array

    @property
    def peak(self) -> int:
        return int(self.levels.max(initial=0))


def live_bytes(tasks: pa.Table, accesses: pa.Table, rank: int, pool: str, within: Sequence[range]) -> Curve:
    """Counts the tensors that start in one of the address ranges `within`."""
    address, inside = pc.field("address"), pc.scalar(False)
    for addresses in within:
        inside |= (address >= addresses.start) & (address < addresses.stop)
    times = tasks.filter(pc.field("rank") == rank).select(["task", "start_ns", "end_ns"])
    touches = accesses.filter((pc.field("pool") == pool) & inside).join(times, "task", join_type="inner")
    lives = touches.group_by(["address", "tensor"]).aggregate([("size", "max"), ("start_ns", "min"), ("end_ns", "max")])
    lives = lives.sort_by([(key, "ascending") for key in ("address", "start_ns_min", "end_ns_max")])
    place, size, born, dead = (lives[name].to_numpy() for name in ("address", "size_max", "start_ns_min", "end_ns_max"))
    # An in-place result takes over its input's bytes, which must not count twice while the task runs.
    handed_over = np.where(place[1:] == place[:-1], dead[:-1], 0)
    born = np.minimum(np.concatenate([born[:1], np.maximum(born[1:], handed_over)]), dead)
    moments, index = np.unique(np.concatenate([born, dead]), return_inverse=True)
    changes = np.zeros(len(moments), np.int64)
    np.add.at(changes, index, np.concatenate([size, -size]))
    return Curve(moments, changes.cumsum())
