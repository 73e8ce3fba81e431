"""Updates of a part of a variable, or of an input that the caller owns. The rest of it is not touched."""

from typing import Any

import numpy as np

from npulab.compiler.graph import Node, ShapeError
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.graph.sharding import ShardingRule
from npulab.compiler.ops.indexing import require_in_range
from npulab.compiler.ops.shapes import axis_of, common_dtype, replaced
from npulab.compiler.ops.training import Assignment
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass, Work


class PartialAssignment(Assignment, abstract=True):
    """An update whose inputs are the variable, the new values, and where they go."""

    domain = DEVICE_DOMAIN
    op_class = OpClass.COPY
    widens = False
    layouts = staticmethod(plain)

    def work(self, inputs: Types, outputs: Types) -> Work:
        return super().work(inputs[1:], inputs[1:2])


class AssignSlice(PartialAssignment):
    """Stores `value` in the block of `variable` that begins at `starts`, which has a position for each axis."""

    def infer(self, variable: TensorType, value: TensorType, starts: TensorType) -> TensorType:
        if value.rank != variable.rank or any(np.greater(value.shape, variable.shape)):
            raise ShapeError(f"{value} does not fit in {variable}")
        if starts.dtype.kind not in "iu" or starts.shape != (variable.rank,):
            raise ShapeError(f"needs an integer start for each axis of {variable}, got {starts}")
        return variable.with_dtype(common_dtype(variable, value))

    def compute(self, variable: Array, value: Array, starts: Array) -> Array:
        block = [slice(start, start + size) for start, size in zip(starts.tolist(), value.shape, strict=True)]
        if any(cut.start < 0 or cut.stop > size for cut, size in zip(block, variable.shape, strict=True)):
            raise ShapeError(f"a block of {list(value.shape)} at {starts.tolist()} leaves {list(variable.shape)}")
        result = variable.copy()
        result[tuple(block)] = value
        return result

    def index_limit(self, node: Node, position: int) -> int | None:
        variable, value, _ = node.inputs
        return 1 + int(min(np.subtract(variable.shape, value.shape), default=0)) if position == 2 else None


class AssignWindow(PartialAssignment):
    """Keeps the latest entries of a sequence: `value` goes along `axis` from `position`, and wraps round at the end."""

    axis: int = 0

    def infer(self, variable: TensorType, value: TensorType, position: TensorType) -> TensorType:
        axis = axis_of(self.axis, variable.rank)
        fits = value.rank == variable.rank and value.shape[axis] <= variable.shape[axis]
        if not fits or replaced(value.shape, axis) != replaced(variable.shape, axis):
            raise ShapeError(f"{value} does not fit in {variable} along axis {self.axis}")
        if position.dtype.kind not in "iu" or position.size != 1:
            raise ShapeError(f"the position must be one integer, got {position}")
        return variable.with_dtype(common_dtype(variable, value))

    def compute(self, variable: Array, value: Array, position: Array) -> Any:
        length, result = variable.shape[self.axis], variable.copy()
        places = [(position.item() + entry) % length for entry in range(value.shape[self.axis])]
        np.moveaxis(result, self.axis, 0)[places] = np.moveaxis(value, self.axis, 0)
        return result


class AssignCache(Assignment):
    """Stores some tokens' keys and values in their caches [batch, capacity, ...], at `positions` [batch, tokens]."""

    op_class = OpClass.COPY
    widens = False
    layouts = staticmethod(plain)

    def infer(
        self, keys: TensorType, values: TensorType, k: TensorType, v: TensorType, positions: TensorType
    ) -> tuple[TensorType, TensorType]:
        for cache, new in ((keys, k), (values, v)):
            if new != cache.with_shape((*positions.shape, *cache.shape[2:])) or new.shape[0] != cache.shape[0]:
                raise ShapeError(f"{new} at the positions {positions} does not fit in the cache {cache}")
        return keys, values

    def compute(self, keys: Array, values: Array, k: Array, v: Array, positions: Array) -> tuple[Array, Array]:
        require_in_range(positions, keys.shape[1])
        keys, values, samples = keys.copy(), values.copy(), np.arange(len(keys))[:, None]
        keys[samples, positions], values[samples, positions] = k, v
        return keys, values

    def work(self, inputs: Types, outputs: Types) -> Work:
        return super().work(inputs[2:], inputs[2:4])

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[0].shape[1] if position == 4 else None

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule([*["b.h."] * 4, "b."], ["b.h."] * 2, pinned=self.overwrites(node))
