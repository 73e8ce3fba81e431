"""Each pool's planned size beside what a run was seen to use."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pyarrow.compute as pc

from npulab.profiling.checker.liveness import Curve, Lives, tensor_lives
from npulab.simulator.program.tasks import Pool, Role
from npulab.simulator.trace import Trace

POOL_TITLES = {Pool.HBM: "HBM", Pool.P2P: "P2P", Pool.HOST: "host", Pool.SVM: "SVM"}


@dataclass(frozen=True)
class PoolUse:
    pool: Pool
    resident: int
    """Weights and variables, which are live throughout and are left out of the other two."""
    planned: int
    lives: Lives

    @cached_property
    def live(self) -> Curve:
        return self.lives.curve()


def pool_uses(trace: Trace, rank: int) -> Iterator[PoolUse]:
    regions = trace.table("regions").filter(pc.field("rank") == rank).to_pylist()
    for pool in Pool:
        held = [region for region in regions if region["pool"] == pool]
        passing = [region for region in held if region["role"] not in (Role.WEIGHTS, Role.VARIABLE)]
        if planned := sum(region["size"] for region in passing):
            within = [range(region["address"], region["address"] + region["size"]) for region in passing]
            lives = tensor_lives(trace.tasks, trace.table("accesses"), rank, pool.value, within)
            yield PoolUse(pool, sum(region["size"] for region in held) - planned, planned, lives)
