"""Finds the arithmetic for a model's kernel tasks."""

import zlib
from collections.abc import Sequence
from functools import partial

import numpy as np

from npulab.compiler.graph.op import op_of
from npulab.compiler.ops.random import Random
from npulab.simulator.sites import Compute
from npulab.simulator.tasks import Kernel
from npulab.simulator.tensors import Array


def bind_kernel(task: Kernel, *, seed: int, rank: int) -> Compute:
    op = op_of(task.routine)
    reads, writes = ([operand.type for operand in side] for side in (task.reads, task.writes))
    name = task.nodes[0] if task.nodes else task.name
    evaluate = partial(op.evaluate_stored, name, task.routine.absent, reads, writes)

    def compute(operands: Sequence[Array], step: int) -> Sequence[Array]:
        if not isinstance(op, Random):
            return evaluate(operands)
        rng = np.random.default_rng([seed, zlib.crc32(f"{task.name} {op.seed}".encode()), rank, step])
        return evaluate(operands, rng=rng)

    return compute
