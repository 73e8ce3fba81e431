"""Resizing."""

from collections.abc import Callable
from functools import partial
from itertools import starmap

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    count_to,
    div,
    emit,
    mul,
    pick,
    size_of,
    sub,
)
from npulab.compiler.frontend.tensorflow.layouts import on_image
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import FLOAT32, INT64, TranslatedTensor, constant
from npulab.compiler.ops.resize import interpolation_weights
from npulab.simulator.program.tensors import Array

_CUBIC_TABLE = 1024
"""TensorFlow looks cubic weights up in a table, and so rounds each position to this many parts of a pixel."""


def _aligns_corners(node: TensorFlowNode) -> bool:
    return node.flag("align_corners") or node.flag("resize_align_corners")


def _coordinates(node: TensorFlowNode) -> str:
    if _aligns_corners(node):
        return "align_corners"
    return "half_pixel" if node.flag("half_pixel_centers") else "asymmetric"


def _resized(node: TensorFlowNode, image: TranslatedTensor, size: TranslatedTensor, **how: object) -> TranslatedTensor:
    mode = _coordinates(node)
    result = emit(
        "Resize", image, None, None, cast(size, INT64), axes=[2, 3], coordinate_transformation_mode=mode, **how
    )
    result.dims = (*image.shape[:2], *(size.sizes or (None, None)))
    return result


def _step(node: TensorFlowNode, old: TranslatedTensor, new: TranslatedTensor) -> TranslatedTensor:
    """From one new pixel to the next, in old ones."""
    if node.flag("align_corners"):
        old, new = (emit("Where", emit("Greater", new, 1), sub(each, 1), each) for each in (old, new))
    return div(cast(old, FLOAT32), cast(new, FLOAT32))


@translates("ResizeBilinear")
def resize_bilinear(node: TensorFlowNode, x: TranslatedTensor, size: TranslatedTensor) -> TranslatedTensor:
    return on_image(node, x, 4, lambda image: _resized(node, cast(image, FLOAT32), size, mode="linear"))


@translates("ResizeNearestNeighbor")
def resize_nearest(node: TensorFlowNode, x: TranslatedTensor, size: TranslatedTensor) -> TranslatedTensor:
    def resize(image: TranslatedTensor) -> TranslatedTensor:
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


def _area_weights(node: TensorFlowNode, old: int, new: int, step: Array) -> Array:
    starts, pixels = np.arange(new)[:, None] * step, np.arange(old + int(step) + 2)
    shares = np.clip(np.minimum(starts + step, pixels + 1) - np.maximum(starts, pixels), 0, None) / step
    return np.column_stack([shares[:, : old - 1], shares[:, old - 1 :].sum(1)])


def _cubic_weights(node: TensorFlowNode, old: int, new: int, step: Array) -> Array:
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


def _by_matrices(image: TranslatedTensor, rows: Array, columns: Array) -> TranslatedTensor:
    return emit("MatMul", constant(rows, FLOAT32), emit("MatMul", cast(image, FLOAT32), constant(columns.T, FLOAT32)))


@translates("ResizeArea", "ResizeBicubic")
def resize_by_matrices(node: TensorFlowNode, x: TranslatedTensor, size: TranslatedTensor) -> TranslatedTensor:
    weights = _area_weights if node.op == "ResizeArea" else _cubic_weights

    def resize(image: TranslatedTensor) -> TranslatedTensor:
        image = cast(image, FLOAT32)
        if node.op == "ResizeBicubic" and (None in image.shape[2:] or size.value is None):
            is_centred = node.flag("half_pixel_centers")
            slope = -0.5 if is_centred else -0.75
            return _resized(node, image, size, mode="cubic", cubic_coeff_a=slope, exclude_outside=is_centred)
        rows, columns = (
            weights(node, old, new, _step(node, constant(old), constant(new)).known())
            for old, new in zip(map(image.size_of, (2, 3)), size.integers(), strict=True)
        )
        return _by_matrices(image, rows, columns)

    return on_image(node, x, 4, resize)


def _lanczos(radius: int, far: Array) -> Array:
    return np.where(far <= radius, np.sinc(far) * np.sinc(far / radius), 0)


def _mitchell(far: Array) -> Array:
    inner, outer = (7 / 6 * far - 2) * far * far + 8 / 9, ((-7 / 18 * far + 2) * far - 10 / 3) * far + 16 / 9
    return np.select([far < 1, far < 2], [inner, outer])


_FILTERS: dict[str, Callable[[Array], Array]] = {
    **{f"lanczos{radius}": partial(_lanczos, radius) for radius in (1, 3, 5)},
    "box": lambda far: (far < 0.5) + 0.5 * (far == 0.5),
    "gaussian": lambda far: np.exp(-2 * far * far) * (far < 1.5),
    "keyscubic": lambda far: interpolation_weights("cubic", far, -0.5),
    "mitchellcubic": _mitchell,
    "triangle": partial(interpolation_weights, "linear"),
}


@translates("ScaleAndTranslate")
def resize_by_filter(
    node: TensorFlowNode,
    x: TranslatedTensor,
    size: TranslatedTensor,
    scales: TranslatedTensor,
    shifts: TranslatedTensor,
) -> TranslatedTensor:
    weigh = _FILTERS[node.choice("kernel_type", _FILTERS, "lanczos3")]

    def weights(old: int, new: int, scale: Array, shift: Array) -> Array:
        places = ((np.arange(new, dtype=FLOAT32) + np.float32(0.5)) * (1 / scale) - shift * (1 / scale))[:, None]
        width = max(1 / scale, 1) if node.flag("antialias", True) else 1
        shares = weigh(np.abs(np.arange(old, dtype=FLOAT32) + np.float32(0.5) - places) / width)
        totals = shares.sum(1, keepdims=True)
        return np.where((places < 0) | (places > old), 0, shares / np.where(totals, totals, 1))

    def resize(image: TranslatedTensor) -> TranslatedTensor:
        geometry = zip(map(image.size_of, (2, 3)), size.integers(), scales.known(), shifts.known(), strict=True)
        return _by_matrices(image, *starmap(weights, geometry))

    return on_image(node, x, 4, resize)
