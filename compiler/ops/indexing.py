"""Lookups by index."""

from collections.abc import Sequence

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value
from npulab.compiler.ops.shapes import axis_of, replaced
from npulab.compiler.ops.storage import Clear
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import OpClass


def require_in_range(indices: Array, length: int) -> None:
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise ShapeError(f"index {outside.flat[0]} is out of range for {length} entries")


class Lookup(Op, abstract=True):
    """An op whose second input indexes its first."""

    op_class = OpClass.INDEX
    widens = False

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        if indices.dtype.kind != "i":
            raise ShapeError(f"indices must be signed integers, got {indices}")
        return table.with_shape(self.result_shape(table, indices))

    def result_shape(self, table: TensorType, indices: TensorType) -> Shape:
        raise NotImplementedError

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        """Return the NumPy index that does the lookup in an array of `rank` dimensions."""
        raise NotImplementedError

    def checked_index(self, indices: Array, table: Shape) -> tuple[Array | slice, ...]:
        raise NotImplementedError

    def compute(self, table: Array, indices: Array) -> Array:
        return table[self.checked_index(indices, table.shape)]


class AxisLookup(Lookup, abstract=True):
    axis: int = 0

    def checked_index(self, indices: Array, table: Shape) -> tuple[Array | slice, ...]:
        require_in_range(indices, table[self.axis])
        return self.index(indices, len(table))

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[0].shape[self.axis] if position == 1 else None


class Gather(AxisLookup):
    def result_shape(self, table: TensorType, indices: TensorType) -> Shape:
        return replaced(table.shape, axis_of(self.axis, table.rank), *indices.shape)

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        return (*[slice(None)] * (self.axis % rank), indices)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        table, indices = node.inputs
        return self.table_gradient(table.type, indices, grad), None

    def table_gradient(self, table: TensorType, indices: Value, grad: Value) -> Value:
        return GatherGrad(self)(Clear(table)(), indices, grad)


class Embedding(Gather):
    """The rows of a table for some tokens. As in PyTorch, the row of the token `padding` gets no gradient."""

    domain = None
    type_name = "Gather"

    padding: int | None = None

    def checked_index(self, indices: Array, table: Shape) -> tuple[Array | slice, ...]:
        if (outside := indices[(indices < 0) | (indices >= table[0])]).size:
            raise ShapeError(f"the token {outside.flat[0]} is not in the vocabulary of {table[0]:,}")
        return self.index(indices, len(table))

    def table_gradient(self, table: TensorType, indices: Value, grad: Value) -> Value:
        return EmbeddingGrad(self)(Clear(table)(), indices, grad)


class GatherElements(AxisLookup):
    def result_shape(self, table: TensorType, indices: TensorType) -> Shape:
        axis = axis_of(self.axis, table.rank)
        others = zip(replaced(indices.shape, axis), replaced(table.shape, axis), strict=False)
        if indices.rank != table.rank or any(wanted > held for wanted, held in others):
            raise ShapeError(f"indices {indices} do not fit {table}")
        return indices.shape

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        index: list[Array] = list(np.indices(indices.shape, sparse=True))
        index[self.axis] = indices
        return tuple(index)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        table, indices = node.inputs
        return GatherElementsGrad(self)(Clear(table.type)(), indices, grad), None


class GatherND(Lookup):
    """A lookup whose indices' last axis holds a place in as many axes of the table, after the `batch_dims`."""

    batch_dims: int = 0

    def result_shape(self, table: TensorType, indices: TensorType) -> Shape:
        shared = self.batch_dims
        fits = 0 <= shared < indices.rank and shared + indices.shape[-1] <= table.rank
        if not fits or indices.shape[:shared] != table.shape[:shared]:
            raise ShapeError(f"indices {indices} do not fit {table}")
        if not indices.shape[-1]:
            raise UnsupportedError("its indices name no axis")
        return (*indices.shape[:-1], *table.shape[shared + indices.shape[-1] :])

    def index(self, indices: Array, rank: int) -> tuple[Array | slice, ...]:
        return (*np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims], *np.moveaxis(indices, -1, 0))

    def checked_index(self, indices: Array, table: Shape) -> tuple[Array | slice, ...]:
        for along, length in zip(np.moveaxis(indices, -1, 0), table[self.batch_dims :], strict=False):
            require_in_range(np.asarray(along), length)
        return self.index(indices, len(table))

    def index_limit(self, node: Node, position: int) -> int | None:
        table, indices = node.inputs[:2]
        return min(table.shape[self.batch_dims :][: indices.shape[-1]]) if position == 1 else None

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        table, indices = node.inputs
        return GatherNDGrad(self)(Clear(table.type)(), indices, grad), None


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


class EmbeddingGrad(Accumulation):
    type_name = "GatherGrad"

    forward: Embedding

    def compute(self, total: Array, indices: Array, grad: Array) -> Array:
        counts = indices != self.forward.padding
        return super().compute(total, indices[counts], grad[counts])


class GatherElementsGrad(Accumulation):
    forward: GatherElements


class GatherNDGrad(Accumulation):
    forward: GatherND
