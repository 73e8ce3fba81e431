"""Means, norms, sums in the log domain and running totals."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.ops.activations import Exp, Neg, Sign
from npulab.compiler.ops.arithmetic import Arithmetic, Expand, div, mul, ones_for_zeros, scaled, sub
from npulab.compiler.ops.normalization import EPSILON, NormalizationGrad
from npulab.compiler.ops.pooling import Pooling
from npulab.compiler.ops.reduction import ReduceL2, ReduceSum, Reduction, sum_to_shape
from npulab.compiler.ops.shapes import axis_of, floating, require_one_number
from npulab.compiler.ops.views import reshape
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import OpClass


class Mean(Arithmetic):
    def compute(self, *operands: Array) -> Any:
        return sum(operands) / len(operands)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [scaled(grad, 1 / len(node.inputs))] * len(node.inputs)


class ReduceL1(Reduction):
    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return np.abs(x).sum(axes)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        (x,) = node.inputs
        return [mul(Sign()(x), self._aligned(grad, x))]


class ReduceSumSquare(Reduction):
    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return (x * x).sum(axes)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        (x,) = node.inputs
        return [mul(x, self._aligned(scaled(grad, 2), x))]


class ReduceLogSum(Reduction):
    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        return np.log(x.sum(axes))

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        (x,) = node.inputs
        return [Expand(x.shape)(self._aligned(mul(grad, Exp()(Neg()(node.output))), x))]


class ReduceLogSumExp(Reduction):
    def reduce(self, x: Array, axes: tuple[int, ...]) -> Any:
        x = x if x.dtype.kind == "f" else x.astype(np.float64)
        largest = x.max(axes, keepdims=True, initial=-np.inf)
        shift = np.where(np.isfinite(largest), largest, 0)
        return np.log(np.exp(x - shift).sum(axes, keepdims=True)) + shift

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        (x,) = node.inputs
        return [mul(self._aligned(grad, x), Exp()(sub(x, self._aligned(node.output, x))))]


class Running(Op, abstract=True):
    """Each element, combined with all before it along the axis that the second input names."""

    op_class = OpClass.REDUCE
    combine: ClassVar[np.ufunc]

    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: TensorType, axis: TensorType) -> TensorType:
        require_one_number(axis, "the axis")
        return x

    def compute(self, x: Array, axis: Array) -> Array:
        along = axis_of(axis.item(), x.ndim)
        order = slice(None, None, -1 if self.reverse else 1)
        totals = self.combine.accumulate(np.moveaxis(x, along, 0)[order], dtype=x.dtype)
        if self.exclusive:
            totals = np.concatenate([np.full_like(totals[:1], self.combine.identity), totals[:-1]])
        return np.moveaxis(totals[order], 0, along)


class CumSum(Running):
    combine = np.add

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        return replace(self, reverse=not self.reverse)(grad, node.inputs[1]), None


class CumProd(Running):
    combine = np.multiply


class LpNormalization(Op):
    op_class = OpClass.NORM

    axis: int = -1
    p: Literal[1, 2] = 2

    def infer(self, x: TensorType) -> TensorType:
        axis_of(self.axis, x.rank)
        return floating(x)

    def compute(self, x: Array) -> Any:
        norm = self._norm.compute(x)
        return x / np.where(norm == 0, 1, norm)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        (x,), y = node.inputs, node.output
        outward = y if self.p == 2 else Sign()(x)
        along = ReduceSum((self.axis,))(mul(grad, y))
        return [div(sub(grad, mul(outward, along)), ones_for_zeros(self._norm(x)))]

    @property
    def _norm(self) -> Reduction:
        return (ReduceL2 if self.p == 2 else ReduceL1)((self.axis,))


class LpPool(Pooling):
    unbounded = True

    p: int = 2

    def compute(self, x: Array) -> Any:
        windows = self.over(x.shape)
        powers = windows.pad(np.abs(x) ** self.p)
        return sum(powers[tap] for tap in windows.taps()) ** (1 / self.p)

    def infer(self, x: TensorType) -> TensorType:
        if self.p < 1:
            raise ShapeError(f"p must be positive, got {self.p}")
        return super().infer(x)


class GroupNormalization(Op):
    """Standardises each image's groups of channels, then scales and shifts each channel."""

    op_class = OpClass.NORM

    num_groups: int
    epsilon: float = EPSILON
    stash_type: int = 1

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType) -> TensorType:
        if x.rank < 2 or self.num_groups < 1 or x.shape[1] % self.num_groups:
            raise ShapeError(f"the channels of {x} do not form {self.num_groups} equal groups")
        if not scale.shape == bias.shape == x.shape[1:2]:
            raise ShapeError(f"needs one value for each channel of {x}, got {scale} and {bias}")
        return floating(x)

    def compute(self, x: Array, scale: Array, bias: Array) -> Any:
        grouped, per_channel = self._shapes(x.shape)
        groups = x.reshape(grouped)
        unit = (groups - groups.mean((2, 3), keepdims=True)) / np.sqrt(groups.var((2, 3), keepdims=True) + self.epsilon)
        return (unit * scale.reshape(per_channel) + bias.reshape(per_channel)).reshape(x.shape)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        x, scale, bias = node.inputs
        grouped, per_channel = self._shapes(x.shape)
        grad, rule = reshape(grad, grouped), NormalizationGrad(self.type_name, (2, 3), self.epsilon)
        dx, dscale = rule.node(grad, reshape(x, grouped), reshape(scale, per_channel)).outputs
        return reshape(dx, x.shape), reshape(dscale, scale.shape), reshape(sum_to_shape(grad, per_channel), bias.shape)

    def _shapes(self, x: Shape) -> tuple[Shape, Shape]:
        """`x` as [batch, groups, channels of a group, pixels], and a value for each channel that broadcasts to it."""
        channels = self.num_groups, x[1] // self.num_groups
        return (x[0], *channels, int(np.prod(x[2:]))), (*channels, 1)
