"""Tells whether a constant mask depends only on how far a key is from its query, without making a large one.

Such a matrix has one value on each diagonal, so its first column and first row say all. A large one is followed back
to the ranges and fills that it is made of, and its ops are run on that border alone.
"""

import math
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Value, Weight
from npulab.compiler.graph.weights import Fill
from npulab.compiler.ops.activations import Unary
from npulab.compiler.ops.arithmetic import Add, Arithmetic, Expand, Sub
from npulab.compiler.ops.logic import Cast, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, Predicate, Where
from npulab.compiler.ops.movement import Slice
from npulab.compiler.ops.patterns import Trilu
from npulab.compiler.ops.views import View
from npulab.compiler.passes.constants import unfolded
from npulab.compiler.passes.fusion.matching import number
from npulab.simulator.program.tensors import Array

MAX_READ = 1 << 20
"""How many elements a mask may have, or anything that it is made of, to be worked out while compiling."""
_MAX_OPS = 128


class _Border(NamedTuple):
    values: Array
    """Up the first column, and then along the first row."""
    slope: int = 0
    """What each step down a diagonal adds, as it does to a position."""


def diagonals(mask: Value, rows: int, columns: int) -> Array | None:
    """The value on each diagonal, from the bottom left, if all the matrices that `mask` broadcasts to have those."""
    is_by_head = mask.type.rank > 2 and mask.shape[-3] > 1  # a learnt bias, which must not be read
    if not mask.weight or not mask.weight.has_values or mask.weight.is_by_rank or is_by_head:
        return None
    border = _Reader().border(mask, rows, columns)
    return border.values if border and not border.slope else None


class _Reader:
    def __init__(self) -> None:
        self._ops_left = _MAX_OPS

    def border(self, value: Value, rows: int, columns: int) -> _Border | None:
        weight, self._ops_left = value.weight, self._ops_left - 1
        if not weight or not weight.type.size or self._ops_left < 0:
            return None
        if isinstance(weight.source, Fill):
            return _Border(np.frombuffer(weight.source.element, value.dtype).repeat(rows + columns - 1))
        if _is_cheap(weight):
            return _measured(weight.load(), rows, columns)
        match value := unfolded(value):
            case Value(Expand(), [x]):
                return self.border(x, rows, columns)
            case Value(View(), [x]) if x.shape[-2:] == value.shape[-2:]:
                return self.border(x, rows, columns)
            case Value(Unary() | Arithmetic() | Predicate() | Where() | Cast()):
                return self._elementwise(value, rows, columns)
            case Value(Trilu(upper), [x, *offset]) if value.shape[-2:] == (rows, columns):
                return self._triangle(x, number(offset[0]) if offset else 0, is_upper=upper)
            case Value(Slice() as op, [x]) if value.shape[-2:] == (rows, columns):
                return self._part(x, *op.index(x.shape)[-2:])
        return None

    def _elementwise(self, value: Value, rows: int, columns: int) -> _Border | None:
        operands = [border for x in value.inputs if (border := self.border(x, rows, columns))]
        if len(operands) < len(value.inputs):
            return None
        match value.op, [operand.slope for operand in operands]:
            case Add(), slopes:
                slope = sum(slopes)
            case Sub(), [left, right]:
                slope = left - right
            case Equal() | Less() | LessOrEqual() | Greater() | GreaterOrEqual(), [left, right] if left == right:
                slope = 0
            case _, slopes if not any(slopes):
                slope = 0
            case _:
                return None
        types = [value.type.with_shape((rows + columns - 1,))]
        (values,) = value.op.evaluate(value.node.name, (), types, [operand.values for operand in operands])
        return _Border(values, slope)

    def _triangle(self, x: Value, offset: float | None, *, is_upper: bool) -> _Border | None:
        rows, columns = x.shape[-2:]
        if offset is None or not (whole := self.border(x, rows, columns)) or whole.slope:
            return None
        ahead = np.arange(1 - rows, columns)
        return _Border(np.where(ahead >= offset if is_upper else ahead <= offset, whole.values, np.zeros((), x.dtype)))

    def _part(self, x: Value, row_cut: slice, column_cut: slice) -> _Border | None:
        height, width = x.shape[-2:]
        rows, columns = range(height)[row_cut], range(width)[column_cut]
        if rows.step != 1 or columns.step != 1 or not (whole := self.border(x, height, width)) or whole.slope:
            return None
        first = columns.start + height - rows.stop
        return _Border(whole.values[first : first + len(rows) + len(columns) - 1])


def _is_cheap(weight: Weight) -> bool:
    pending, seen = [weight], {weight}
    while pending:
        if (part := pending.pop()).type.size > MAX_READ or len(seen) > _MAX_OPS:
            return False
        pending += set(part.operands) - seen
        seen.update(part.operands)
    return True


def _measured(array: Array, rows: int, columns: int) -> _Border | None:
    height, width = (1, 1, *array.shape)[-2:]
    matrices = array.reshape(math.prod(array.shape[:-2]), height, width)
    if (matrices != (matrix := matrices[0])).any():
        return None
    whole = np.broadcast_to(matrix, (rows, columns))
    values = np.concatenate([whole[:0:-1, 0], whole[0]])
    if 1 in (rows, columns) or matrix.size == 1:
        return _Border(values)
    is_vector = 1 in matrix.shape
    earlier, later = (matrix.flat[:-1], matrix.flat[1:]) if is_vector else (matrix[:-1, :-1], matrix[1:, 1:])
    if (earlier == later).all():
        return _Border(values)
    if matrix.dtype.kind == "i" and matrix.itemsize >= 4 and len(steps := np.unique(later - earlier)) == 1:
        return _Border(values, int(steps[0]))
    return None
