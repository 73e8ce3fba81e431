"""Comparisons, boolean ops, selection and casts."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value
from npulab.compiler.ops.shapes import broadcast, common_dtype
from npulab.compiler.ops.storage import scalar
from npulab.simulator.tensors import Array, DType, TensorType
from npulab.simulator.work import OpClass


class Predicate(Op, abstract=True):
    test: ClassVar[np.ufunc]

    def infer(self, *operands: TensorType) -> TensorType:
        common_dtype(*operands)
        return TensorType(np.dtype(bool), broadcast(*(operand.shape for operand in operands)))

    def compute(self, *operands: Array) -> Array:
        result: Array = self.test(*operands)
        return result


class Equal(Predicate):
    test = np.equal


class Less(Predicate):
    test = np.less


class LessOrEqual(Predicate):
    test = np.less_equal


class Greater(Predicate):
    test = np.greater


class GreaterOrEqual(Predicate):
    test = np.greater_equal


class And(Predicate):
    test = np.logical_and


class Or(Predicate):
    test = np.logical_or


class Xor(Predicate):
    test = np.logical_xor


class Not(Predicate):
    test = np.logical_not


class IsNaN(Predicate):
    test = np.isnan


class Where(Op):
    def infer(self, condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
        if condition.dtype != bool:
            raise ShapeError(f"the condition must be boolean, got {condition}")
        return TensorType(common_dtype(x, y), broadcast(condition.shape, x.shape, y.shape))

    def compute(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        condition, zero = node.inputs[0], scalar(0, grad)
        return None, self(condition, grad, zero), self(condition, zero, grad)


def _is_ordinary(dtype: np.dtype[Any]) -> bool:
    return dtype.name == "bfloat16" or issubclass(dtype.type, np.bool | np.integer | np.floating)


class Cast(Op):
    op_class = OpClass.CAST

    to: DType
    # These two speak only of 8-bit floats, but exporters write them on any cast.
    saturate: bool = True
    round_mode: str = "up"

    def infer(self, x: TensorType) -> TensorType:
        if not (_is_ordinary(x.dtype) and _is_ordinary(self.to)):
            raise UnsupportedError("casts of 8-bit floats and narrower types saturate")
        return x.with_dtype(self.to)

    def compute(self, x: Array) -> Array:
        return x.astype(self.to)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [Cast(node.inputs[0].dtype)(grad)]
