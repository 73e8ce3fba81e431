"""Finds the arithmetic for a model's kernel tasks."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npulab.compiler.graph.op import op_of
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.status import OverflowAccess
from npulab.simulator.overflow import OverflowFlag
from npulab.simulator.sites import Compute
from npulab.simulator.tasks import Kernel
from npulab.simulator.tensors import Array


def bind_kernel(task: Kernel, *, seed: int, rank: int, overflow: OverflowFlag | None = None) -> Compute:
    """A timing-only run has no `overflow`, since it leaves out the kernels that might raise it."""
    op = op_of(task.routine)
    reads, writes = ([operand.type for operand in side] for side in (task.reads, task.writes))
    name = task.nodes[0] if task.nodes else task.name
    evaluate = partial(op.evaluate_stored, name, task.routine.absent, reads, writes)

    def context(step: int) -> dict[str, Any]:
        if isinstance(op, Random):
            return {"rng": np.random.default_rng([seed, zlib.crc32(f"{task.name} {op.seed}".encode()), rank, step])}
        return {"flag": overflow or OverflowFlag()} if isinstance(op, OverflowAccess) else {}

    def compute(operands: Sequence[Array], step: int) -> Sequence[Array]:
        results = evaluate(operands, **context(step))
        if overflow:
            overflow.watch(results)
        return results

    return compute
