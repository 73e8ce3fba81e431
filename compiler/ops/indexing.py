"""Lookups by index."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value
from npulab.compiler.graph.op import STORED_WITH_ITS_NAME
from npulab.compiler.graph.sharding import LocalPart, ShardingRule, labels
from npulab.compiler.ops.shapes import axis_of, replaced
from npulab.compiler.ops.storage import Clear
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import OpClass

_ENTRIES = "e"
"""The label of the axis that a lookup indexes."""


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

    def sharding(self, node: Node) -> ShardingRule:
        table, indices, rows = self.labels(*node.inputs)
        return ShardingRule([table, indices], [rows], contiguous=_ENTRIES)

    def local(self, part: LocalPart) -> Op | Node:
        if part.label != _ENTRIES:
            return self
        return ShardGather(self, part.whole.inputs[0].shape[self.axis]).node(*part.inputs, part.position())

    def labels(self, table: Value, indices: Value) -> tuple[str, str, str]:
        """Those of the table, the indices and the result."""
        others, places = labels(table.type.rank), labels(indices.type.rank, first=table.type.rank)
        axis = axis_of(self.axis, table.type.rank)
        before, after = others[:axis], others[axis + 1 :]
        return before + _ENTRIES + after, places, before + places + after


class Embedding(Gather):
    """The rows of a table for some tokens. As in PyTorch, the row of the token `padding` gets no gradient."""

    domain = None
    type_name = "Gather"

    padding: int | None = None
    vocabulary: int | None = None
    """How many tokens there are, if the table has spare rows beyond them."""

    def checked_index(self, indices: Array, table: Shape) -> tuple[Array | slice, ...]:
        tokens = self.vocabulary or table[0]
        if (outside := indices[(indices < 0) | (indices >= tokens)]).size:
            raise ShapeError(f"the token {outside.flat[0]} is not in the vocabulary of {tokens:,}")
        return self.index(indices, len(table))

    def table_gradient(self, table: TensorType, indices: Value, grad: Value) -> Value:
        return EmbeddingGrad(self)(Clear(table)(), indices, grad)

    def index_limit(self, node: Node, position: int) -> int | None:
        return self.vocabulary or node.inputs[0].shape[0] if position == 1 else None


class ShardGather(Op):
    """A lookup in the rank's own run of a table's `entries`. It gives zeros for those of other ranks."""

    domain = None
    op_class = OpClass.INDEX
    type_name = "Gather"
    widens = False

    forward: Annotated[Gather, *STORED_WITH_ITS_NAME]
    entries: int

    def infer(self, table: TensorType, indices: TensorType, position: TensorType) -> TensorType:
        return self.forward.infer(table, indices)

    def compute(self, table: Array, indices: Array, position: Array) -> Array:
        axis = axis_of(self.forward.axis, table.ndim)
        self.forward.checked_index(indices, replaced(table.shape, axis, self.entries))
        own, is_own = self.own_indices(table, indices, position)
        rows = np.take(table, np.where(is_own, own, 0), axis)
        return np.where(is_own.reshape(own.shape + (1,) * (table.ndim - axis - 1)), rows, np.zeros((), table.dtype))

    def index_limit(self, node: Node, position: int) -> int | None:
        tokens = self.forward.vocabulary if isinstance(self.forward, Embedding) else None
        return tokens or self.entries if position == 1 else None

    def own_indices(self, table: Array, indices: Array, position: Array) -> tuple[Array, Array]:
        """The indices as the rank counts them, and which of them are in its `table`."""
        length = table.shape[self.forward.axis]
        own = np.asarray(indices % self.entries - position * length)
        return own, np.asarray((own >= 0) & (own < length))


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

    def sharding(self, node: Node) -> ShardingRule:
        table, indices, rows = self.forward.labels(*node.inputs[:2])
        return ShardingRule([table, indices, rows], [table], added=[0], contiguous=_ENTRIES)

    def local(self, part: LocalPart) -> Op | Node:
        if part.label != _ENTRIES:
            return self
        lookup = ShardGather(self.forward, part.whole.output.shape[self.forward.axis])
        return ShardGatherGrad(lookup).node(*part.inputs, part.position())


class ShardGatherGrad(Op):
    """An `Accumulation` in the rank's own run of a table."""

    domain = None
    op_class = OpClass.INDEX
    type_name = "GatherGrad"

    lookup: ShardGather

    def infer(self, total: TensorType, indices: TensorType, grad: TensorType, position: TensorType) -> TensorType:
        return total

    def overwrites(self, node: Node) -> Sequence[int]:
        return [0]

    def compute(self, total: Array, indices: Array, grad: Array, position: Array) -> Array:
        forward, (own, counts) = self.lookup.forward, self.lookup.own_indices(total, indices, position)
        if isinstance(forward, Embedding):
            counts &= indices != forward.padding
        return GatherGrad(forward).compute(total, own[counts], grad[forward.index(counts, total.ndim)])


class EmbeddingGrad(GatherGrad):
    type_name = "GatherGrad"

    forward: Embedding

    def compute(self, total: Array, indices: Array, grad: Array) -> Array:
        counts = indices != self.forward.padding
        return super().compute(total, indices[counts], grad[counts])


class GatherElementsGrad(Accumulation):
    forward: GatherElements


class GatherNDGrad(Accumulation):
    forward: GatherND
