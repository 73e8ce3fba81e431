"""Ops on the bits of their elements."""

from typing import Any, Literal

import numpy as np

from npulab.compiler.graph import Op, ShapeError
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.arithmetic import Arithmetic, Combination
from npulab.simulator.program.tensors import Array, DType, TensorType, dtype_name
from npulab.simulator.program.work import OpClass


class BitwiseAnd(Combination):
    combine = np.bitwise_and


class BitwiseOr(Combination):
    combine = np.bitwise_or


class BitwiseXor(Combination):
    combine = np.bitwise_xor


class BitwiseNot(Arithmetic):
    compute = np.invert


class BitShift(Arithmetic):
    direction: Literal["LEFT", "RIGHT"]

    def compute(self, x: Array, places: Array) -> Any:
        """Shift `x`. NumPy, like ONNX, shifts every bit out if `places` is negative or too many."""
        return x << places if self.direction == "LEFT" else x >> places


class BitCast(Op):
    op_class = OpClass.COPY
    widens = False

    to: DType

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype.itemsize != self.to.itemsize:
            raise ShapeError(f"the elements of {x} are not as wide as {dtype_name(self.to)}")
        return x.with_dtype(self.to)

    def compute(self, x: Array) -> Array:
        return x.view(self.to)

    def narrowing(self) -> Narrowing:
        return Narrowing.NEVER
