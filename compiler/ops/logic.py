"""Comparisons, boolean ops, selection and casts."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.sharding import ShardingRule
from npulab.compiler.ops.precision import largest_value
from npulab.compiler.ops.shapes import broadcast, common_dtype
from npulab.compiler.ops.storage import scalar
from npulab.simulator.program.tensors import Array, DType, TensorType, is_float
from npulab.simulator.program.work import OpClass


class Predicate(Op, abstract=True):
    def infer(self, *operands: TensorType) -> TensorType:
        common_dtype(*operands)
        return TensorType(np.dtype(bool), broadcast(*(operand.shape for operand in operands)))

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node)


class Equal(Predicate):
    compute = np.equal


class Less(Predicate):
    compute = np.less


class LessOrEqual(Predicate):
    compute = np.less_equal


class Greater(Predicate):
    compute = np.greater


class GreaterOrEqual(Predicate):
    compute = np.greater_equal


class And(Predicate):
    compute = np.logical_and


class Or(Predicate):
    compute = np.logical_or


class Xor(Predicate):
    compute = np.logical_xor


class Not(Predicate):
    compute = np.logical_not


class IsNaN(Predicate):
    compute = np.isnan


class IsInf(Predicate):
    detect_negative: bool = True
    detect_positive: bool = True

    def compute(self, x: Array) -> Any:
        return np.isinf(x) & np.where(x < 0, self.detect_negative, self.detect_positive)


class Where(Op):
    vector_instructions = 2

    def infer(self, condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
        if condition.dtype != bool:
            raise ShapeError(f"the condition must be boolean, got {condition}")
        return TensorType(common_dtype(x, y), broadcast(condition.shape, x.shape, y.shape))

    def compute(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        condition, zero = node.inputs[0], scalar(0, grad)
        return None, self(condition, grad, zero), self(condition, zero, grad)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node)


class Cast(Op):
    op_class = OpClass.CAST

    to: DType
    # These two speak only of 8-bit floats, but exporters write them on any cast.
    saturate: bool = True
    round_mode: Literal["up", "down", "nearest"] = "up"

    def infer(self, x: TensorType) -> TensorType:
        return x.with_dtype(self.to)

    def compute(self, x: Array) -> Array:
        if x.dtype.kind == "V":  # NumPy converts the integers of 2 and 4 bits only to its own types
            x = x.astype(np.int8)
        if self.to.name == "float8_e8m0fnu":
            from onnx.numpy_helper import to_float8e8m0

            return to_float8e8m0(x, self.saturate, self.round_mode)
        if self.saturate and self.to.name.startswith("float8"):
            x = np.clip(x, -largest_value(self.to), largest_value(self.to))
        return x.astype(self.to)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [Cast(node.inputs[0].dtype)(grad)]

    def sharding(self, node: Node) -> ShardingRule:
        given = node.inputs[0].dtype
        is_exact = is_float(given) and given.itemsize < self.to.itemsize
        return ShardingRule.alike(node, linear=[(0,)] * is_exact)


def cast_if_needed(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else Cast(np.dtype(dtype))(x)
