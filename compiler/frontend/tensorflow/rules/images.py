"""Resizing, moves between space, depth and batch, and the ops of detectors."""

from itertools import product

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    count_to,
    div,
    emit,
    mul,
    part,
    pick,
    reshape,
    shape_of,
    size_of,
    sub,
    transpose,
    unsqueeze,
    vector,
)
from npulab.compiler.frontend.tensorflow.layouts import from_first, on_image
from npulab.compiler.frontend.tensorflow.nodes import Node
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.indexing import sliced
from npulab.compiler.frontend.tensorflow.tensors import FLOAT32, INT32, INT64, Tensor, constant
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.ops.resize import interpolation_weights
from npulab.simulator.tensors import Array

_CUBIC_TABLE = 1024
"""TensorFlow looks cubic weights up in a table, and so rounds each position to this many parts of a pixel."""


def _coordinates(node: Node) -> str:
    if node.flag("align_corners"):
        return "align_corners"
    return "half_pixel" if node.flag("half_pixel_centers") else "asymmetric"


def _resized(node: Node, image: Tensor, size: Tensor, **how: object) -> Tensor:
    mode = _coordinates(node)
    result = emit(
        "Resize", image, None, None, cast(size, INT64), axes=[2, 3], coordinate_transformation_mode=mode, **how
    )
    result.dims = (*image.shape[:2], *(size.sizes or (None, None)))
    return result


def _step(node: Node, old: Tensor, new: Tensor) -> Tensor:
    """From one new pixel to the next, in old ones."""
    if node.flag("align_corners"):
        old, new = (emit("Where", emit("Greater", new, 1), sub(each, 1), each) for each in (old, new))
    return div(cast(old, FLOAT32), cast(new, FLOAT32))


@translates("ResizeBilinear")
def resize_bilinear(node: Node, x: Tensor, size: Tensor) -> Tensor:
    return on_image(node, x, 4, lambda image: _resized(node, cast(image, FLOAT32), size, mode="linear"))


@translates("ResizeNearestNeighbor")
def resize_nearest(node: Node, x: Tensor, size: Tensor) -> Tensor:
    def resize(image: Tensor) -> Tensor:
        pairs = zip(image.shape[2:], size.sizes or (None, None), strict=True)
        if not node.flag("align_corners") and all(
            old and new in (old, 2 * old, 4 * old, 8 * old) for old, new in pairs
        ):
            rounding = "round_prefer_ceil" if node.flag("half_pixel_centers") else "floor"
            return _resized(node, image, size, nearest_mode=rounding)
        # At other scales ties fall as float32 rounds them, so this repeats TensorFlow's arithmetic.
        for axis in (2, 3):
            old, new = size_of(image, axis), cast(pick(size, axis - 2), INT64)
            centres = add(cast(count_to(new), FLOAT32), 0.5 * node.flag("half_pixel_centers"))
            places = add(mul(centres, _step(node, old, new)), 0.5 * node.flag("align_corners"))
            image = emit("Gather", image, emit("Min", cast(places, INT64), sub(old, 1)), axis=axis)
        return image

    return on_image(node, x, 4, resize)


def _area_weights(node: Node, old: int, new: int, step: Array) -> Array:
    starts, pixels = np.arange(new)[:, None] * step, np.arange(old + int(step) + 2)
    shares = np.clip(np.minimum(starts + step, pixels + 1) - np.maximum(starts, pixels), 0, None) / step
    return np.column_stack([shares[:, : old - 1], shares[:, old - 1 :].sum(1)])


def _cubic_weights(node: Node, old: int, new: int, step: Array) -> Array:
    is_centred = node.flag("half_pixel_centers")
    shift = np.float32(0.5 * is_centred)
    places = ((np.arange(new, dtype=FLOAT32) + shift) * step - shift)[:, None]
    pixels = np.floor(places).astype(int) + np.arange(-1, 3)
    distances = pixels - np.rint(places.astype(float) * _CUBIC_TABLE) / _CUBIC_TABLE
    shares = interpolation_weights("cubic", distances, -0.5 if is_centred else -0.75)
    if is_centred:
        shares *= (pixels >= 0) & (pixels < old)
        shares /= shares.sum(1, keepdims=True)
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], np.clip(pixels, 0, old - 1)), shares)
    return weights


@translates("ResizeArea", "ResizeBicubic")
def resize_by_matrices(node: Node, x: Tensor, size: Tensor) -> Tensor:
    weights = _area_weights if node.op == "ResizeArea" else _cubic_weights

    def resize(image: Tensor) -> Tensor:
        image = cast(image, FLOAT32)
        if node.op == "ResizeBicubic" and (None in image.shape[2:] or size.value is None):
            is_centred = node.flag("half_pixel_centers")
            slope = -0.5 if is_centred else -0.75
            return _resized(node, image, size, mode="cubic", cubic_coeff_a=slope, exclude_outside=is_centred)
        rows, columns = (
            weights(node, old, new, _step(node, constant(old), constant(new)).known())
            for old, new in zip(map(image.size_of, (2, 3)), size.integers(), strict=True)
        )
        return emit("MatMul", constant(rows, FLOAT32), emit("MatMul", image, constant(columns.T, FLOAT32)))

    return on_image(node, x, 4, resize)


@translates("DepthToSpace", "SpaceToDepth")
def depth_and_space(node: Node, x: Tensor) -> Tensor:
    return on_image(node, x, 4, lambda image: emit(node.op, image, blocksize=node.integer("block_size")))


def _blocks(node: Node, given: tuple[Tensor, ...]) -> tuple[list[int], Tensor]:
    """The block's size along each axis, and a row of margins for each."""
    sizes = given[0].integers() if node.op.endswith("ND") else [node.integer("block_size")] * 2
    if min(sizes, default=0) < 1:
        raise ShapeError(f"its blocks must have positive sizes, got {sizes}")
    return sizes, cast(given[-1], INT64)


def _spatial_start(x: Tensor, blocks: list[int]) -> tuple[Tensor, int]:
    return (x.first, 2) if x.first and len(blocks) < x.rank - 1 else (x, 1)


@translates("SpaceToBatchND", "SpaceToBatch")
def space_to_batch(node: Node, x: Tensor, *given: Tensor) -> Tensor:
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
    return result if source is x else from_first(result)


@translates("BatchToSpaceND", "BatchToSpace")
def batch_to_space(node: Node, x: Tensor, *given: Tensor) -> Tensor:
    blocks, crops = _blocks(node, given)
    source, start = _spatial_start(x, blocks)
    count, end, shape = len(blocks), start + len(blocks), shape_of(source)
    batch, lengths = div(pick(shape, 0), int(np.prod(blocks))), mul(part(shape, start, end), blocks)
    tiled = reshape(source, vector(*blocks, batch, part(shape, 1)))
    pairs = [axis for at in range(count) for axis in (count + start + at, at)]
    order = [*range(count, count + start), *pairs, *range(count + end, count + source.rank)]
    whole = reshape(transpose(tiled, order), vector(batch, part(shape, 1, start), lengths, part(shape, end)))
    result = sliced(whole, pick(crops, 0, 1), sub(lengths, pick(crops, 1, 1)), list(range(start, end)))
    return result if source is x else from_first(result)


@translates("CropAndResize")
def crop_and_resize(node: Node, x: Tensor, boxes: Tensor, owners: Tensor, size: Tensor) -> Tensor:
    """Each new pixel looks its neighbours up among the pixels of all the images, listed as rows."""
    is_nearest = node.choice("method", ("bilinear", "nearest"), "bilinear") == "nearest"
    x.dims = x.dims or (None,) * 4
    taps, inside = [], []
    for axis, count in enumerate(size.integers()):
        last = cast(sub(size_of(x, axis + 1), 1), FLOAT32)
        start, stop = (reshape(pick(boxes, axis + side, 1), [-1, 1, 1, 1]) for side in (0, 2))
        steps = constant(np.arange(count).reshape((1, count, 1, 1) if axis == 0 else (1, 1, count, 1)), FLOAT32)
        places = mul(mul(add(start, stop), 0.5), last)
        if count > 1:
            places = add(mul(start, last), mul(steps, div(mul(sub(stop, start), last), count - 1)))
        inside.append(emit("And", emit("GreaterOrEqual", places, 0), emit("LessOrEqual", places, last)))
        places = emit("Min", emit("Max", places, 0), last)
        low = emit("Floor", add(places, 0.5) if is_nearest else places)
        share = sub(places, low)
        taps.append(
            [(low, constant(1, FLOAT32))] if is_nearest else [(low, sub(1, share)), (emit("Ceil", places), share)]
        )
    pixels = reshape(cast(x, FLOAT32), vector(-1, size_of(x, 3)))
    top, total = mul(reshape(cast(owners, INT64), [-1, 1, 1, 1]), size_of(x, 1)), constant(0, FLOAT32)
    for (row, row_share), (column, column_share) in product(*taps):
        index = add(mul(add(top, cast(row, INT64)), size_of(x, 2)), cast(column, INT64))
        total = add(
            total, mul(emit("Gather", pixels, emit("Squeeze", index, [3]), axis=0), mul(row_share, column_share))
        )
    return emit("Where", emit("And", *inside), total, node.real("extrapolation_value", 0.0))


@translates("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in range(2, 6)))
def suppression(node: Node, boxes: Tensor, scores: Tensor, most: Tensor, *thresholds: Tensor) -> list[Tensor]:
    if len(thresholds) > 2 and thresholds[2].known().any():
        raise UnsupportedError("it suppresses softly")
    limits = [
        reshape(cast(each, FLOAT32), [1])
        for each in thresholds[:2] or [constant(node.real("iou_threshold", 0.5), FLOAT32)]
    ]
    batched = unsqueeze(cast(boxes, FLOAT32), 0), unsqueeze(cast(scores, FLOAT32), 0, 1)
    kept = pick(emit("NonMaxSuppression", *batched, vector(most), *limits), 2, 1)
    results, count = [cast(kept, INT32), *[emit("Gather", scores, kept)] * node.op.endswith("5")], size_of(kept, 0)
    if node.flag("pad_to_max_output_size"):
        results = [emit("Pad", each, vector(0, sub(cast(most, INT64), count))) for each in results]
    return [*results, cast(count, INT32)]


@translates("AdjustContrastv2")
def contrast(node: Node, x: Tensor, factor: Tensor) -> Tensor:
    mean = emit("ReduceMean", x, [-3, -2])
    return add(mul(sub(x, mean), cast(factor, x.dtype)), mean)
