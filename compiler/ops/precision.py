"""The ops that a precision mode adds to a model."""

from typing import Any

import ml_dtypes
import numpy as np

from npulab.compiler.graph import Op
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
    """Widens a gradient and takes the loss scale out of it, in one kernel."""

    domain = None

    scale: float

    def narrowing(self) -> Narrowing:
        return Narrowing.NEVER

    def infer(self, grad: TensorType) -> TensorType:
        return grad.with_dtype(np.promote_types(grad.dtype, np.float32))

    def compute(self, grad: Array) -> Any:
        return grad / self.scale
