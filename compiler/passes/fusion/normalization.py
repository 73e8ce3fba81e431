"""LayerNorm and RMSNorm, as exporters spell them out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Value, Weight
from npulab.compiler.ops.activations import Reciprocal, Sqrt
from npulab.compiler.ops.arithmetic import Add, Div, Mul, Pow, Sub
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.normalization import GemmaRMSNorm, LayerNormalization, RMSNormalization
from npulab.compiler.ops.reduction import ReduceMean
from npulab.compiler.ops.storage import Constant
from npulab.compiler.passes.constants import unfolded
from npulab.compiler.passes.fusion.matching import before_widening, either_order, is_half, number
from npulab.simulator.program.tensors import is_float


class _Normalized(NamedTuple):
    """`x / sqrt(mean(x * x) + epsilon) * scale`, with the mean taken over the axes from `axis` on."""

    x: Value
    axis: int
    epsilon: float
    scale: Value | None = None

    def scale_or_ones(self) -> Value:
        return self.scale or Constant(Weight.filled(self.x.type.with_shape(self.x.shape[self.axis :]), 1))()

    def takes(self, operand: Value) -> bool:
        """Whether `operand` varies only along the axes that are normalised."""
        spanned = self.x.shape[self.axis :]
        return operand.shape[self.axis :] == spanned and all(size == 1 for size in operand.shape[: self.axis])


def fuse_rms_norm(value: Value) -> Value | None:
    """A half-precision model casts to float32 for it, and back before or after the scale. So does the kernel."""
    if not (norm := _scaled(_before_narrowing(value))):
        return None
    norm = norm._replace(x=before_widening(norm.x)) if is_half(value) else norm
    kind, scale = RMSNormalization, norm.scale_or_ones()
    for weight, one in either_order(unfolded(scale), Add):
        if number(one) == 1 and weight.shape == scale.shape:
            kind, scale = GemmaRMSNorm, weight
    if scale.dtype != value.dtype:
        scale = before_widening(unfolded(scale))
    if not norm.x.dtype == scale.dtype == value.dtype:
        return None
    return _fitting(norm._replace(scale=scale), kind(norm.axis, norm.epsilon), norm.x)


def _before_narrowing(value: Value) -> Value:
    match value:
        case Value(Cast(), [wide]) if wide.dtype == np.float32 and is_half(value):
            return wide
    return value


def fuse_layer_norm(value: Value) -> Value | None:
    """It is the RMS norm of `x - mean(x)`, and may have a bias."""
    for scaled, bias in (*either_order(value, Add), (value, None)):
        if (norm := _scaled(scaled)) and norm.x.dtype == value.dtype and (not bias or norm.takes(bias)):
            match norm.x:
                case Value(Sub(), [x, Value(ReduceMean(), [same]) as mean]) if same is x:
                    if _first_reduced_axis(mean) == norm.axis:
                        return _fitting(norm, LayerNormalization(norm.axis, norm.epsilon), x, *filter(None, [bias]))
    return None


def _fitting(norm: _Normalized, op: LayerNormalization, x: Value, *bias: Value) -> Value | None:
    operands = norm.scale_or_ones(), *bias
    return op(x, *operands) if all(each.type.rank <= x.type.rank for each in operands) else None


def _scaled(value: Value) -> _Normalized | None:
    for unit, scale in either_order(value, Mul):
        if (norm := _normalized(_before_narrowing(unit))) and norm.takes(scale):
            return norm._replace(scale=scale)
    return _normalized(value)


def _normalized(value: Value) -> _Normalized | None:
    for x, radicand in _quotients_by_root(value):
        for mean, small in either_order(radicand, Add):
            axis, epsilon = _first_reduced_axis(mean), number(small)
            if axis and epsilon is not None and _squared(mean.inputs[0]) is x and is_float(x.dtype):
                return _Normalized(x, axis, epsilon)
    return None


def _quotients_by_root(value: Value) -> Iterator[tuple[Value, Value]]:
    """`x` and `y`, where the value is `x / sqrt(y)`."""
    match value:
        case Value(Div(), [x, Value(Sqrt(), [y])]):
            yield x, y
    for x, factor in either_order(value, Mul):
        match factor:
            case Value(Reciprocal(), [Value(Sqrt(), [y])]):
                yield x, y
            case Value(Div(), [one, Value(Sqrt(), [y])]) if number(one) == 1:
                yield x, y
            case Value(Pow(), [y, exponent]) if number(exponent) == -1 / 2:
                yield x, y


def _squared(value: Value) -> Value | None:
    match value:
        case Value(Pow(), [x, exponent]) if number(exponent) == 2 and x.shape == value.shape:
            return x
        case Value(Mul(), [x, same]) if same is x:
            return x
    return None


def _first_reduced_axis(value: Value) -> int | None:
    """For a mean over the last axes that keeps them, the first of those, counted from the end."""
    match value:
        case Value(ReduceMean(axes, keepdims=True), [x]) if axes:
            rank = x.type.rank
            if sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank)):
                return -len(axes)
    return None
