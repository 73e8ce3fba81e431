"""Moves between space, depth and batch."""

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    cast,
    div,
    emit,
    mul,
    part,
    pick,
    reshape,
    shape_of,
    sub,
    transpose,
    vector,
)
from npulab.compiler.frontend.tensorflow.layouts import from_first, on_image, to_first
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.indexing import sliced
from npulab.compiler.frontend.tensorflow.tensors import INT64, TranslatedTensor
from npulab.compiler.graph import ShapeError


@translates("DepthToSpace", "SpaceToDepth")
def depth_and_space(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return on_image(node, x, 4, lambda image: emit(node.op, image, blocksize=node.integer("block_size")))


def _blocks(node: TensorFlowNode, given: tuple[TranslatedTensor, ...]) -> tuple[list[int], TranslatedTensor]:
    """The block's size along each axis, and a row of margins for each."""
    sizes = given[0].integers() if node.op.endswith("ND") else [node.integer("block_size")] * 2
    if min(sizes, default=0) < 1:
        raise ShapeError(f"its blocks must have positive sizes, got {sizes}")
    return sizes, cast(given[-1], INT64)


def _spatial_start(x: TranslatedTensor, blocks: list[int]) -> tuple[TranslatedTensor, int]:
    return (x.first, 2) if x.first and len(blocks) < x.rank - 1 else (x, 1)


@translates("SpaceToBatchND", "SpaceToBatch")
def space_to_batch(node: TensorFlowNode, x: TranslatedTensor, *given: TranslatedTensor) -> TranslatedTensor:
    blocks, margins = _blocks(node, given)
    source, start = _spatial_start(x, blocks)
    end = start + len(blocks)
    whole = emit("Pad", source, vector(transpose(margins, [1, 0])), None, list(range(start, end)))
    whole.dims = tuple(
        (whole.dims[axis] if whole.dims else None) if start <= axis < end else size
        for axis, size in enumerate(source.shape)
    )
    shape = shape_of(whole)
    counts = [div(pick(shape, start + at), size) for at, size in enumerate(blocks)]
    split = [each for pair in zip(counts, blocks, strict=True) for each in pair]
    tiled = reshape(whole, vector(part(shape, 0, start), *split, part(shape, end)))
    last = end + len(blocks)
    order = [*range(start + 1, last, 2), *range(start), *range(start, last, 2), *range(last, source.rank + len(blocks))]
    batch = mul(pick(shape, 0), int(np.prod(blocks)))
    result = reshape(transpose(tiled, order), vector(batch, part(shape, 1, start), *counts, part(shape, end)))
    result = result if source is x else from_first(result)
    if len(blocks) == x.rank - 2:
        result.interleaved = to_first(whole, x.rank) if source is x else whole, blocks
    return result


def _cropped(x: TranslatedTensor, crops: TranslatedTensor, axes: range) -> TranslatedTensor:
    if crops.value is not None and not crops.value.any():
        return x
    return sliced(x, pick(crops, 0, 1), sub(part(shape_of(x), axes.start, axes.stop), pick(crops, 1, 1)), list(axes))


@translates("BatchToSpaceND", "BatchToSpace")
def batch_to_space(node: TensorFlowNode, x: TranslatedTensor, *given: TranslatedTensor) -> TranslatedTensor:
    blocks, crops = _blocks(node, given)
    if x.interleaved and x.interleaved[1] == blocks:
        return from_first(_cropped(x.interleaved[0], crops, range(2, x.rank)))
    source, start = _spatial_start(x, blocks)
    count, end, shape = len(blocks), start + len(blocks), shape_of(source)
    batch, lengths = div(pick(shape, 0), int(np.prod(blocks))), mul(part(shape, start, end), blocks)
    tiled = reshape(source, vector(*blocks, batch, part(shape, 1)))
    pairs = [axis for at in range(count) for axis in (count + start + at, at)]
    order = [*range(count, count + start), *pairs, *range(count + end, count + source.rank)]
    whole = reshape(transpose(tiled, order), vector(batch, part(shape, 1, start), lengths, part(shape, end)))
    result = _cropped(whole, crops, range(start, end))
    return result if source is x else from_first(result)
