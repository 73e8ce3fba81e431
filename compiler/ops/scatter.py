"""Writes by index."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.indexing import Accumulation, GatherElements, GatherND, Lookup
from npulab.compiler.ops.shapes import axis_of, common_dtype, replaced
from npulab.compiler.ops.storage import zeros
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass

_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Scattering(Op, abstract=True):
    """Puts each update where `lookup` would have found it, in a copy of the table."""

    op_class = OpClass.INDEX

    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"

    @property
    def lookup(self) -> Lookup:
        raise NotImplementedError

    def infer(self, table: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        if (wanted := self.lookup.infer(table, indices).shape) != updates.shape:
            raise ShapeError(f"indices {indices} into {table} need updates of {list(wanted)}, got {updates}")
        return table.with_dtype(common_dtype(table, updates))

    def compute(self, table: Array, indices: Array, updates: Array) -> Any:
        index: Any = self.lookup.checked_index(indices, table.shape)
        if self.reduction == "mean":
            return _mean(table, index, updates)
        result = table.copy()
        if self.reduction == "none":
            result[index] = updates
        else:
            _COMBINE[self.reduction].at(result, index, updates)
        return result

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        _, indices, updates = node.inputs
        if self.reduction not in ("none", "add"):
            raise UnsupportedError(f"{self.type_name} has no gradient with the reduction {self.reduction!r}")
        kept = grad if self.reduction == "add" else self(grad, indices, zeros(updates.type))
        return kept, None, self.lookup(grad, indices)

    def index_limit(self, node: Node, position: int) -> int | None:
        return self.lookup.index_limit(node, position)

    def narrowing(self) -> Narrowing:
        return Narrowing.FOLLOWS if self.reduction in ("none", "max", "min") else Narrowing.RISKY


def _mean(table: Array, index: Any, updates: Array) -> Any:
    """Return the mean of each element and its updates. Python's own integers keep the sums from overflowing."""
    is_whole = table.dtype.kind in "iu"
    totals, counts = table.astype(object if is_whole else np.float64), np.ones(table.shape, np.int64)
    np.add.at(totals, index, updates.astype(totals.dtype))
    np.add.at(counts, index, 1)
    return totals // counts.astype(object) if is_whole else totals / counts


class ScatterElements(Scattering):
    axis: int = 0

    @property
    def lookup(self) -> Lookup:
        return GatherElements(self.axis)


class ScatterND(Scattering):
    @property
    def lookup(self) -> Lookup:
        return GatherND()


class ScatterAdd(Accumulation):
    """The kernel of a ScatterSum."""

    forward: GatherND

    def compute(self, total: Array, indices: Array, grad: Array) -> Array:
        self.forward.checked_index(indices, total.shape)
        return super().compute(total, indices, grad)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        return None, None, self.forward(grad, node.inputs[1])

    def index_limit(self, node: Node, position: int) -> int | None:
        return self.forward.index_limit(node, position)


class TensorScatter(Op):
    """Writes each sample's new tokens into its cache, from the position that the third input gives."""

    op_class = OpClass.INDEX
    widens = False

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    def infer(self, cache: TensorType, update: TensorType, starts: TensorType | None = None) -> TensorType:
        axis = axis_of(self.axis, cache.rank)
        fits = update.rank == cache.rank and update.shape[axis] <= cache.shape[axis]
        if not axis or not fits or replaced(update.shape, axis) != replaced(cache.shape, axis):
            raise ShapeError(f"cannot write {update} into {cache} along axis {self.axis}")
        if starts and starts.shape != cache.shape[:1]:
            raise ShapeError(f"needs a position for each sample of {cache}, got {starts}")
        return cache.with_dtype(common_dtype(cache, update))

    def compute(self, cache: Array, update: Array, starts: Array | None = None) -> Array:
        length, result = cache.shape[self.axis], cache.copy()
        places = np.arange(update.shape[self.axis]) + (0 if starts is None else starts[:, None])
        if self.mode == "circular":
            places %= length
        elif (outside := places[(places < 0) | (places >= length)]).size:
            raise ShapeError(f"position {outside[0]} is outside a cache of {length}")
        np.moveaxis(result, self.axis, 1)[np.arange(len(cache))[:, None], places] = np.moveaxis(update, self.axis, 1)
        return result
