"""Lookups by index."""

from collections.abc import Sequence

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.ops.shapes import axis_of, replaced
from npulab.compiler.ops.storage import Clear
from npulab.simulator.tensors import Array, TensorType
from npulab.simulator.work import OpClass


def require_in_range(indices: Array, length: int) -> None:
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise ShapeError(f"index {outside.flat[0]} is out of range for {length} entries")


class Lookup(Op, abstract=True):
    """Its second input indexes its first along `axis`."""

    op_class = OpClass.INDEX
    widens = False

    axis: int = 0

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        """The NumPy index that does the lookup in an array of `rank` dimensions."""
        raise NotImplementedError

    def compute(self, table: Array, indices: Array) -> Array:
        require_in_range(indices, table.shape[self.axis])
        return table[self.index(indices, table.ndim)]

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[0].shape[self.axis] if position == 1 else None

    def _axis(self, table: TensorType, indices: TensorType) -> int:
        if indices.dtype.kind != "i":
            raise ShapeError(f"indices must be signed integers, got {indices}")
        return axis_of(self.axis, table.rank)


class Gather(Lookup):
    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        return table.with_shape(replaced(table.shape, self._axis(table, indices), *indices.shape))

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        return (*[slice(None)] * (self.axis % rank), indices)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        table, indices = node.inputs
        return GatherGrad(self)(Clear(table.type)(), indices, grad), None


class GatherElements(Lookup):
    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        axis = self._axis(table, indices)
        others = zip(replaced(indices.shape, axis), replaced(table.shape, axis), strict=False)
        if indices.rank != table.rank or any(wanted > held for wanted, held in others):
            raise ShapeError(f"indices {indices} do not fit {table}")
        return table.with_shape(indices.shape)

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        index: list[Array] = list(np.indices(indices.shape, sparse=True))
        index[self.axis] = indices
        return tuple(index)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        table, indices = node.inputs
        return GatherElementsGrad(self)(Clear(table.type)(), indices, grad), None


class Accumulation(Op, abstract=True):
    """Adds into memory that must have been cleared, as a chip's atomic kernels do."""

    domain = None
    op_class = OpClass.INDEX

    forward: Lookup

    def infer(self, total: TensorType, indices: TensorType, grad: TensorType) -> TensorType:
        return total

    def overwrites(self, node: Node) -> Sequence[int]:
        return [0]

    def compute(self, total: Array, indices: Array, grad: Array) -> Array:
        total = total.copy()
        np.add.at(total, self.forward.index(indices, total.ndim), grad)  # type: ignore[arg-type]
        return total


class GatherGrad(Accumulation):
    forward: Gather


class GatherElementsGrad(Accumulation):
    forward: GatherElements
