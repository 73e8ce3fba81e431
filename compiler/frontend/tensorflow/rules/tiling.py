"""Moves between space, depth and batch."""

import numpy as np

from npulab.compiler.frontend.tensorflow.layouts import from_nchw, on_image, to_nchw
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import INT64
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.indexing import sliced
from npulab.compiler.frontend.tensorflow.tensors import Tensor, emit, shape_of, vector
from npulab.compiler.graph import ShapeError


@translates("DepthToSpace", "SpaceToDepth")
def depth_and_space(node: NodeDef, x: Tensor) -> Tensor:
    return on_image(node, x, 4, lambda image: emit(node.op, image, blocksize=node.integer("block_size")))


def _blocks(node: NodeDef, given: tuple[Tensor, ...]) -> tuple[list[int], Tensor]:
    """Return the block's size along each axis, and a row of margins for each."""
    sizes = given[0].integers() if node.op.endswith("ND") else [node.integer("block_size")] * 2
    if min(sizes, default=0) < 1:
        raise ShapeError(f"its blocks must have positive sizes, got {sizes}")
    return sizes, given[-1].cast(INT64)


def _spatial_start(x: Tensor, blocks: list[int]) -> tuple[Tensor, int]:
    return (x.nchw, 2) if x.nchw and len(blocks) < x.rank - 1 else (x, 1)


@translates("SpaceToBatchND", "SpaceToBatch")
def space_to_batch(node: NodeDef, x: Tensor, *given: Tensor) -> Tensor:
    blocks, margins = _blocks(node, given)
    source, start = _spatial_start(x, blocks)
    end = start + len(blocks)
    whole = emit("Pad", source, vector(margins.transpose([1, 0])), None, list(range(start, end)))
    whole.dims = tuple(
        (whole.dims[axis] if whole.dims else None) if start <= axis < end else size
        for axis, size in enumerate(source.shape)
    )
    shape = shape_of(whole)
    counts = [shape.take(start + at) / size for at, size in enumerate(blocks)]
    split = [each for pair in zip(counts, blocks, strict=True) for each in pair]
    tiled = whole.reshape(vector(shape[:start], *split, shape[end:]))
    last = end + len(blocks)
    order = [*range(start + 1, last, 2), *range(start), *range(start, last, 2), *range(last, source.rank + len(blocks))]
    batch = shape.take(0) * int(np.prod(blocks))
    result = tiled.transpose(order).reshape(vector(batch, shape[1:start], *counts, shape[end:]))
    result = result if source is x else from_nchw(result)
    if len(blocks) == x.rank - 2:
        result.interleaved = to_nchw(whole, x.rank) if source is x else whole, blocks
    return result


def _cropped(x: Tensor, crops: Tensor, axes: range) -> Tensor:
    if crops.value is not None and not crops.value.any():
        return x
    return sliced(x, crops.take(0, 1), shape_of(x)[axes.start : axes.stop] - crops.take(1, 1), list(axes))


@translates("BatchToSpaceND", "BatchToSpace")
def batch_to_space(node: NodeDef, x: Tensor, *given: Tensor) -> Tensor:
    blocks, crops = _blocks(node, given)
    if x.interleaved and x.interleaved[1] == blocks:
        return from_nchw(_cropped(x.interleaved[0], crops, range(2, x.rank)))
    source, start = _spatial_start(x, blocks)
    count, end, shape = len(blocks), start + len(blocks), shape_of(source)
    batch, lengths = shape.take(0) / int(np.prod(blocks)), shape[start:end] * blocks
    tiled = source.reshape(vector(*blocks, batch, shape[1:]))
    pairs = [axis for at in range(count) for axis in (count + start + at, at)]
    order = [*range(count, count + start), *pairs, *range(count + end, count + source.rank)]
    whole = tiled.transpose(order).reshape(vector(batch, shape[1:start], lengths, shape[end:]))
    result = _cropped(whole, crops, range(start, end))
    return result if source is x else from_nchw(result)
