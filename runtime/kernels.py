"""Finds the arithmetic for a model's kernel tasks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from npulab.compiler.graph.op import Op, op_of
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.status import OverflowAccess
from npulab.runtime.overflows import find_overflow, may_have_overflowed
from npulab.simulator.engine.overflow import Overflow, OverflowFlag
from npulab.simulator.engine.sites import Compute
from npulab.simulator.program.tasks import Kernel
from npulab.simulator.program.tensors import Array


@dataclass
class Kernels:
    """One rank's arithmetic in one run. A timing-only run skips kernels, and so has no `overflow` flag."""

    seed: int
    rank: int
    overflow: OverflowFlag | None = None
    overflows: dict[str, Overflow] = field(default_factory=dict)
    """The first loss of values to a 16-bit type in each task."""
    first_step: int = 0
    """The steps trained in earlier calls, so that random ops go on drawing from there."""
    _draws: Counter[tuple[str, int]] = field(default_factory=Counter)
    """How often each random kernel has run in each step."""

    def __call__(self, task: Kernel) -> Compute:
        op = op_of(task.routine)
        reads, writes = ([operand.type for operand in side] for side in (task.reads, task.writes))
        name = task.nodes[0] if task.nodes else task.name
        evaluate = partial(op.evaluate_stored, name, task.routine.absent, reads, writes)

        def compute(operands: Sequence[Array], step: int) -> Sequence[Array]:
            if isinstance(op, Random):
                self._draws[task.name, step] += 1
            results = evaluate(operands, **self._context(op, task.name, step))
            if self.overflow:
                self.overflow.watch(results)
                if task.name not in self.overflows and may_have_overflowed(op, results):
                    context = self._context(op, task.name, step)
                    if found := find_overflow(op, task, operands, results, context):
                        self.overflows[task.name] = found
            return results

        return compute

    def _context(self, op: Op, name: str, step: int) -> dict[str, Any]:
        if isinstance(op, Random):
            draw = self._draws[name, step] - 1
            return {"rng": op.generator(self.seed, name, self.rank, self.first_step + step, draw)}
        return {"flag": self.overflow or OverflowFlag()} if isinstance(op, OverflowAccess) else {}
