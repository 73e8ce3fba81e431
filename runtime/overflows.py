"""Notices a kernel that loses values to a 16-bit type, since a later op may hide that from the outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from npulab.compiler.graph import Op
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.precision import PrecisionCast, largest_value
from npulab.simulator.engine.overflow import Overflow, overflow_of
from npulab.simulator.program.layouts import unpack
from npulab.simulator.program.tasks import Kernel
from npulab.simulator.program.tensors import Array, dtype_name

_INFINITY = {np.dtype(each): np.array(np.inf, each).view(np.uint16) for each in (np.float16, ml_dtypes.bfloat16)}
_MAGNITUDE = np.uint16(0x7FFF)


def may_have_overflowed(op: Op, results: Sequence[Array]) -> bool:
    """Whether a 16-bit result is not finite, or a cast gave only zeros. Testing bits is far faster than arithmetic."""
    for result in results if op.widens else ():  # an op that only moves rounds nothing
        if result.size and result.dtype in _INFINITY:
            largest = np.max(result.view(np.uint16) & _MAGNITUDE)
            if largest >= _INFINITY[result.dtype] or (not largest and isinstance(op, PrecisionCast)):
                return True
    return False


def find_overflow(
    op: Op, task: Kernel, operands: Sequence[Array], results: Sequence[Array], context: Mapping[str, Any]
) -> Overflow | None:
    """The values that a kernel lost. Running it again in float32 tells those from infinities that were there."""
    given = [unpack(values, operand.type) for values, operand in zip(operands, task.reads, strict=True)]
    types = [each.type.plain for each in task.writes]
    wide_types = [type.with_dtype(np.float32) if type.dtype in _INFINITY else type for type in types]
    is_cast = isinstance(op, Cast | PrecisionCast)
    exact = given if is_cast else op.evaluate(task.name, task.routine.absent, wide_types, given, **context)
    for written, result, wide in zip(task.writes, results, exact, strict=True):
        if (dtype := result.dtype) not in _INFINITY:
            continue
        narrow = unpack(result, written.type)
        lost = np.isfinite(wide) & (~np.isfinite(narrow) if narrow.any() else wide != 0)
        if any(values.dtype == dtype and np.any(values == -largest_value(dtype)) for values in given):
            lost &= wide > 0  # a saturated mask on a negative score gives the minus infinity that it stands for
        if lost.any():
            name = written.tensor.removesuffix(f"/{dtype_name(dtype)}") if is_cast else written.tensor
            return overflow_of(name, task.nodes, dtype, int(lost.sum()), float(np.abs(wide[lost]).max()))
    return None
