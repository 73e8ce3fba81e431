"""Ops that find the largest or smallest elements. Of equal ones, the first wins."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.ops.indexing import GatherElements, GatherElementsGrad
from npulab.compiler.ops.shapes import axis_of, replaced
from npulab.compiler.ops.storage import Clear
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass


class ArgExtreme(Op, abstract=True):
    op_class = OpClass.REDUCE
    find: ClassVar[Any]

    axis: int = 0
    keepdims: bool = True
    select_last_index: bool = False

    def infer(self, x: TensorType) -> TensorType:
        axis = axis_of(self.axis, x.rank)
        if not x.shape[axis]:
            raise ShapeError(f"axis {self.axis} of {x} has no elements to choose from")
        return TensorType(np.dtype(np.int64), replaced(x.shape, axis, *[1] * self.keepdims))

    def compute(self, x: Array) -> Any:
        if self.select_last_index:
            return x.shape[self.axis] - 1 - self.find(np.flip(x, self.axis), self.axis, keepdims=self.keepdims)
        return self.find(x, self.axis, keepdims=self.keepdims)


class ArgMax(ArgExtreme):
    find = staticmethod(np.argmax)


class ArgMin(ArgExtreme):
    find = staticmethod(np.argmin)


class Hardmax(Op):
    op_class = OpClass.REDUCE

    axis: int = -1

    def infer(self, x: TensorType) -> TensorType:
        axis_of(self.axis, x.rank)
        return x

    def compute(self, x: Array) -> Array:
        marks = np.zeros_like(x)
        np.put_along_axis(marks, x.argmax(self.axis, keepdims=True), 1, self.axis)
        return marks


class TopK(Op):
    """Gives the `K` largest or smallest values and their indices, sorted even where `sorted` leaves that open."""

    op_class = OpClass.REDUCE

    K: int
    axis: int = -1
    largest: bool = True
    sorted: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        axis = axis_of(self.axis, x.rank)
        if not 0 <= self.K <= x.shape[axis]:
            raise ShapeError(f"cannot take {self.K} elements along axis {self.axis} of {x}")
        values = x.with_shape(replaced(x.shape, axis, self.K))
        return values, values.with_dtype(np.int64)

    def compute(self, x: Array) -> tuple[Array, Array]:
        places = np.arange(self.K)
        if self.largest:  # sorted backwards and read from the end, so that the first of equals wins and NaN is largest
            last = x.shape[self.axis] - 1
            indices = last - np.argsort(np.flip(x, self.axis), self.axis, stable=True).take(last - places, self.axis)
        else:
            indices = np.argsort(x, self.axis, stable=True).take(places, self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def gradient(self, node: Node, grad: Value, _: None) -> Sequence[Value]:
        return [GatherElementsGrad(GatherElements(self.axis))(Clear(node.inputs[0].type)(), node.outputs[1], grad)]
