"""Ops that lay elements out in a fixed pattern: triangles, one-hot rows, blocks of pixels and reversed sequences."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import plain
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.movement import Movement
from npulab.compiler.ops.shapes import axis_of, require_one_number
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass


class Trilu(Op):
    """Keeps one side of diagonal `k` in each matrix, and the diagonal itself."""

    widens = False
    layouts = staticmethod(plain)

    upper: bool = True

    def infer(self, x: TensorType, k: TensorType | None = None) -> TensorType:
        if x.rank < 2:
            raise ShapeError(f"needs [..., rows, columns], got {x}")
        require_one_number(k, "the diagonal")
        return x

    def compute(self, x: Array, k: Array | None = None) -> Array:
        rows, columns = np.ogrid[: x.shape[-2], : x.shape[-1]]
        diagonal = 0 if k is None else k.item()
        kept = columns - rows >= diagonal if self.upper else columns - rows <= diagonal
        return np.where(kept, x, np.zeros((), x.dtype))

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        k = node.inputs[1:]
        return self(grad, *k), *[None] * len(k)


class OneHot(Op):
    """Marks each index's place in a row of `depth`. Its second input is the pair of values for off and on."""

    op_class = OpClass.FILL

    depth: int | float
    axis: int = -1

    def infer(self, indices: TensorType, values: TensorType) -> TensorType:
        if values.size != 2 or not 1 <= self.depth < np.inf:
            raise ShapeError(f"needs two values and a positive depth, got {values} and {self.depth}")
        axis = axis_of(self.axis, indices.rank + 1)
        return values.with_shape((*indices.shape[:axis], int(self.depth), *indices.shape[axis:]))

    def compute(self, indices: Array, values: Array) -> Any:
        depth, whole, (off, on) = int(self.depth), indices.astype(np.int64), values.ravel()
        marked = np.where(whole < 0, whole + depth, whole)[..., None] == np.arange(depth)
        return np.moveaxis(np.where(marked, on, off), -1, self.axis)

    def index_limit(self, node: Node, position: int) -> int | None:
        return None if position else int(self.depth)

    def narrowing(self) -> Narrowing:
        return Narrowing.NEVER  # its indices may be floats


class PixelShuffle(Movement, abstract=True):
    """Trades square blocks of pixels for channels. In mode DCR, a pixel's place in its block changes slowest."""

    op_class = OpClass.TRANSPOSE

    blocksize: int
    mode: Literal["DCR", "CRD"] = "DCR"

    def _require_image(self, x: TensorType) -> None:
        if x.rank != 4 or self.blocksize < 1:
            raise ShapeError(f"needs [batch, channels, height, width] and a positive blocksize, got {x}")


class DepthToSpace(PixelShuffle):
    def infer(self, x: TensorType) -> TensorType:
        self._require_image(x)
        (batch, channels, height, width), side = x.shape, self.blocksize
        if channels % side**2:
            raise ShapeError(f"the channels of {x} do not fill blocks of {side} × {side}")
        return x.with_shape((batch, channels // side**2, height * side, width * side))

    def compute(self, x: Array) -> Array:
        batch, channels, height, width = x.shape
        block, depth = (self.blocksize, self.blocksize), channels // self.blocksize**2
        if self.mode == "DCR":
            pixels = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
        else:
            pixels = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
        return pixels.reshape(self.infer(TensorType.of(x)).shape)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [SpaceToDepth(self.blocksize, self.mode)(grad)]


class SpaceToDepth(PixelShuffle):
    def infer(self, x: TensorType) -> TensorType:
        self._require_image(x)
        (batch, channels, height, width), side = x.shape, self.blocksize
        if height % side or width % side:
            raise ShapeError(f"the pixels of {x} do not fill blocks of {side} × {side}")
        return x.with_shape((batch, channels * side**2, height // side, width // side))

    def compute(self, x: Array) -> Array:
        (batch, channels, height, width), side = x.shape, self.blocksize
        blocks = x.reshape(batch, channels, height // side, side, width // side, side)
        order = (0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return blocks.transpose(order).reshape(self.infer(TensorType.of(x)).shape)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [DepthToSpace(self.blocksize, self.mode)(grad)]


def reversed_in_time(x: Array, lengths: Array) -> Any:
    """Reverse each sample's sequence in `x`, [time, batch, ...]. What follows its end stays where it is."""
    if (outside := lengths[(lengths < 0) | (lengths > len(x))]).size:
        raise ShapeError(f"a sequence length of {outside[0]} does not fit {len(x)} steps")
    time, sample = np.ogrid[: x.shape[0], : x.shape[1]]
    return x[np.where(time < lengths, lengths - 1 - time, time), sample]


class ReverseSequence(Movement):
    op_class = OpClass.INDEX

    batch_axis: int = 1
    time_axis: int = 0

    def infer(self, x: TensorType, lengths: TensorType) -> TensorType:
        if x.rank < 2 or {self.batch_axis, self.time_axis} != {0, 1}:
            raise ShapeError(f"the batch and time axes must be the first two of {x}")
        if lengths.shape != (x.shape[self.batch_axis],):
            raise ShapeError(f"needs a length for each sample of {x}, got {lengths}")
        return x

    def compute(self, x: Array, lengths: Array) -> Any:
        return reversed_in_time(x.swapaxes(0, self.time_axis), lengths).swapaxes(0, self.time_axis)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        return self(grad, node.inputs[1]), None
