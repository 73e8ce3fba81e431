"""Conversions between real numbers and the integers or tiny floats that stand for them."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Weight
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.shapes import axis_of, floating, replaced
from npulab.simulator.program.tensors import SMALL_BYTES, Array, DType, TensorType, dtype_name, is_float
from npulab.simulator.program.work import OpClass
from npulab.simulator.units import ceil_div

UINT8 = np.dtype(np.uint8)


def saturated(steps: Array, zero_point: Any, dtype: np.dtype[Any]) -> Any:
    """Return the integers of `dtype` nearest to so many steps from the zero point. Halves round to even."""
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return np.clip(np.rint(steps) + zero_point, limits.min, limits.max).astype(np.int32).astype(dtype)


class Quantized(Op, abstract=True):
    def narrowing(self) -> Narrowing:
        """Never narrow, since a scale that is rounded no longer belongs to its integers."""
        return Narrowing.NEVER


class LinearQuantization(Quantized, abstract=True):
    """A conversion with a scale and zero point for the whole tensor, each index along `axis`, or each block."""

    op_class = OpClass.CAST

    axis: int = 1
    block_size: int = 0
    output_dtype: DType | None = None

    def _require_fit(self, x: TensorType, *factors: TensorType | None) -> None:
        for factor in (factor for factor in factors if factor and factor.size != 1):
            axis = axis_of(self.axis, x.rank)
            wanted = x.shape[axis : axis + 1]
            if self.block_size > 0:
                wanted = replaced(x.shape, axis, ceil_div(x.shape[axis], self.block_size))
            if factor.shape != wanted:
                raise ShapeError(f"{x} needs one scale and zero point, or {list(wanted)} of them, got {factor}")

    def _spread(self, factor: Array, x: Array) -> Array:
        """Return `factor`, shaped so that it broadcasts against `x`."""
        if factor.size == 1:
            return factor.reshape(())
        if self.block_size > 0:
            return factor.take(np.arange(x.shape[self.axis]) // self.block_size, self.axis)
        return factor.reshape(-1, *[1] * (x.ndim - 1 - self.axis % x.ndim))


class QuantizeLinear(LinearQuantization):
    widens = False  # the zero point's dtype is the result's

    saturate: bool = True
    precision: DType | None = None
    """The division's dtype, which is otherwise that of a float16 or bfloat16 scale, or float32."""

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> TensorType:
        self._require_fit(x, scale, zero_point)
        if zero_point and self.output_dtype is not None and self.output_dtype != zero_point.dtype:
            raise ShapeError(f"output_dtype {dtype_name(self.output_dtype)} contradicts the zero point {zero_point}")
        return x.with_dtype(self._dtype(zero_point))

    def compute(self, x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        dtype = self._dtype(zero_point)
        usual = scale.dtype if scale.itemsize == 2 else np.float32
        division = usual if self.precision is None else self.precision
        steps = np.asarray(x.astype(division) / self._spread(scale, x).astype(division), np.float32)
        offset = np.float32(0) if zero_point is None else self._spread(zero_point, x).astype(np.float32)
        if is_float(dtype):
            return Cast(dtype, self.saturate).compute(np.where(offset == 0, steps, steps + offset))
        return saturated(steps, offset, dtype)

    def _dtype(self, zero_point: TensorType | Array | None) -> np.dtype[Any]:
        if zero_point is not None:
            return zero_point.dtype
        return UINT8 if self.output_dtype is None else self.output_dtype


class DequantizeLinear(LinearQuantization):
    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType | None = None) -> TensorType:
        self._require_fit(x, scale, zero_point)
        if zero_point and zero_point.dtype != x.dtype:
            raise ShapeError(f"the zero point {zero_point} must have the dtype of {x}")
        return x.with_dtype(floating(scale).dtype if self.output_dtype is None else self.output_dtype)

    def compute(self, x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        steps = x.astype(np.float32)
        if zero_point is not None:
            steps = steps - self._spread(zero_point, x).astype(np.float32)
        return steps * self._spread(scale, x)

    def fold(self, node: Node, types: Sequence[TensorType]) -> Sequence[Weight] | None:
        """Fold only small weights. Large ones stay quantised in memory, which is what they were quantised for."""
        return super().fold(node, types) if types[0].nbytes <= SMALL_BYTES else None


class DynamicQuantizeLinear(Quantized):
    """Quantises to uint8, with the scale and zero point that span the input and zero."""

    op_class = OpClass.REDUCE

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return x.with_dtype(UINT8), TensorType(floating(x).dtype, ()), TensorType(UINT8, ())

    def compute(self, x: Array) -> tuple[Any, Any, Any]:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = (high - low) / np.iinfo(UINT8).max if high > low else x.dtype.type(1)
        zero_point = saturated(-low / scale, 0, UINT8)
        return saturated(x / scale, zero_point, UINT8), scale, zero_point
