"""The ops that a precision mode adds to a model."""

from typing import Any

import ml_dtypes
import numpy as np

from npulab.compiler.graph import Op
from npulab.compiler.graph.layouts import Layouts, Types, pairwise
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.conversions import Conversion
from npulab.simulator.tensors import Array, DType, TensorType
from npulab.simulator.work import OpClass


def largest_value(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


class PrecisionCast(Conversion):
    """Rounds to the nearest value of `to`. What is too large becomes infinite, unless it `saturates`."""

    op_class = OpClass.CAST

    to: DType
    saturates: bool = False
    """Whether finite values stay finite. Masks need that: they use float32's lowest value as a finite infinity."""

    @property
    def type_name(self) -> str:
        return "Cast"

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.to)

    def compute(self, x: Array) -> Array:
        largest = largest_value(self.to)
        if self.saturates and not -largest <= x.min(initial=0) <= x.max(initial=0) <= largest:
            x = np.where(np.isfinite(x), np.clip(x, -largest, largest), x)
        return x.astype(self.to)


class Unscale(Op):
    """Widens a bucket's gradients and takes the loss scale out of them. Most are small, so one kernel does them all."""

    domain = None

    scale: float

    def narrowing(self) -> Narrowing:
        return Narrowing.NEVER

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        return pairwise(inputs)

    def infer(self, *grads: TensorType) -> tuple[TensorType, ...]:
        return tuple(grad.with_dtype(np.promote_types(grad.dtype, np.float32)) for grad in grads)

    def compute(self, *grads: Array) -> tuple[Any, ...]:
        return tuple(grad / self.scale for grad in grads)
