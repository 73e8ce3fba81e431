"""Small questions that rules ask about a value."""

import math
from collections.abc import Iterator

import numpy as np

from npulab.compiler.graph import Op, Value
from npulab.compiler.ops.arithmetic import Div, Mul
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import GradientBarrier, View
from npulab.compiler.passes.constants import small_weight
from npulab.simulator.program.tensors import Array, is_float

_TYPED_DIGITS = 1e-5
"""Models spell constants such as the root of 2 with as few as six digits."""
_MAX_VIEWS = 16


def folded(value: Value) -> Value:
    """A new value as a constant, if it is known. No pass folds what a fusion makes."""
    return Constant(value.weight)() if value.weight and not isinstance(value.op, Constant) else value


def is_view(value: Value) -> bool:
    """Whether it is a view that a rule may look through: no control edge holds it, and no gradient needs it."""
    return isinstance(value.op, View) and not isinstance(value.op, GradientBarrier) and not value.node.after


def viewed(value: Value) -> Value:
    for _ in range(_MAX_VIEWS):
        if not is_view(value):
            break
        (value,) = value.inputs
    return value


def is_half(value: Value) -> bool:
    return is_float(value.dtype) and value.dtype.itemsize == 2


def before_widening(value: Value) -> Value:
    """A half-precision value, in place of its cast to float32. Kernels widen what they load."""
    match value:
        case Value(Cast(), [narrow]) if value.dtype == np.float32 and is_half(narrow):
            return narrow
    return value


def small_constant(value: Value) -> Array | None:
    return small_weight(value.weight) if value.weight else None


def number(value: Value) -> float | None:
    """The one element of a real constant."""
    if value.type.size != 1 or value.dtype.kind == "c" or (array := small_constant(value)) is None:
        return None
    return float(array.item())


def is_close(found: float, wanted: float, like: Value) -> bool:
    """Equal, as nearly as the dtype of `like` can say it."""
    step = float(np.spacing(np.ones((), like.dtype)))
    return math.isclose(found, wanted, rel_tol=max(_TYPED_DIGITS, step))


def either_order(value: Value, kind: type[Op]) -> Iterator[tuple[Value, Value]]:
    """The two operands of a commutative op, both ways round."""
    if isinstance(value.op, kind) and len(value.inputs) == 2:
        a, b = value.inputs
        yield a, b
        yield b, a


def scalings(value: Value) -> Iterator[tuple[Value, float]]:
    """The ways to write `value` as a tensor times a number, starting with itself times 1."""
    yield value, 1
    for x, other in either_order(value, Mul):
        if (factor := number(other)) is not None:
            yield x, factor
    match value:
        case Value(Div(), [x, other]) if divisor := number(other):
            yield x, 1 / divisor
