"""Resizing."""

from collections.abc import Callable
from functools import partial
from itertools import starmap

import numpy as np

from npulab.compiler.frontend.tensorflow.layouts import on_image
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import FLOAT32, INT64
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, arange, constant, emit, where
from npulab.compiler.ops.resize import interpolation_weights
from npulab.simulator.program.tensors import Array

_CUBIC_TABLE = 1024
"""TensorFlow looks cubic weights up in a table, and so rounds each position to this many parts of a pixel."""


def _resized(node: NodeDef, image: Tensor, size: Tensor, **how: object) -> Tensor:
    if node.flag("align_corners") or node.flag("resize_align_corners"):
        mode = "align_corners"
    else:
        mode = "half_pixel" if node.flag("half_pixel_centers") else "asymmetric"
    sizes = size.cast(INT64)
    result = emit("Resize", image, None, None, sizes, axes=[2, 3], coordinate_transformation_mode=mode, **how)
    result.dims = (*image.shape[:2], *(size.sizes or (None, None)))
    return result


def _step(node: NodeDef, old: Tensor, new: Tensor) -> Tensor:
    """Return the distance from one new pixel to the next, in old pixels."""
    if node.flag("align_corners"):
        old, new = (where(new > 1, each - 1, each) for each in (old, new))
    return old.cast(FLOAT32) / new.cast(FLOAT32)


@translates("ResizeBilinear")
def resize_bilinear(node: NodeDef, x: Tensor, size: Tensor) -> Tensor:
    return on_image(node, x, 4, lambda image: _resized(node, image.cast(FLOAT32), size, mode="linear"))


@translates("ResizeNearestNeighbor")
def resize_nearest(node: NodeDef, x: Tensor, size: Tensor) -> Tensor:
    def resize(image: Tensor) -> Tensor:
        pairs = zip(image.shape[2:], size.sizes or (None, None), strict=True)
        is_exact = all(old and new in (old, 2 * old, 4 * old, 8 * old) for old, new in pairs)
        if not node.flag("align_corners") and is_exact:
            rounding = "round_prefer_ceil" if node.flag("half_pixel_centers") else "floor"
            return _resized(node, image, size, nearest_mode=rounding)
        # At other scales ties fall as float32 rounds them, so this repeats TensorFlow's arithmetic.
        for axis in (2, 3):
            old, new = image.size(axis), size.take(axis - 2).cast(INT64)
            centres = arange(new).cast(FLOAT32) + 0.5 * node.flag("half_pixel_centers")
            places = centres * _step(node, old, new) + 0.5 * node.flag("align_corners")
            image = image.take(emit("Min", places.cast(INT64), old - 1), axis)
        return image

    return on_image(node, x, 4, resize)


def _area_weights(node: NodeDef, old: int, new: int, step: Array) -> Array:
    starts, pixels = np.arange(new)[:, None] * step, np.arange(old + int(step) + 2)
    shares = np.clip(np.minimum(starts + step, pixels + 1) - np.maximum(starts, pixels), 0, None) / step
    return np.column_stack([shares[:, : old - 1], shares[:, old - 1 :].sum(1)])


def _cubic_weights(node: NodeDef, old: int, new: int, step: Array) -> Array:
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


def _by_matrices(image: Tensor, rows: Array, columns: Array) -> Tensor:
    return emit("MatMul", constant(rows, FLOAT32), emit("MatMul", image.cast(FLOAT32), constant(columns.T, FLOAT32)))


@translates("ResizeArea", "ResizeBicubic")
def resize_by_matrices(node: NodeDef, x: Tensor, size: Tensor) -> Tensor:
    weights = _area_weights if node.op == "ResizeArea" else _cubic_weights

    def resize(image: Tensor) -> Tensor:
        image = image.cast(FLOAT32)
        if node.op == "ResizeBicubic" and (None in image.shape[2:] or size.value is None):
            is_centred = node.flag("half_pixel_centers")
            slope = -0.5 if is_centred else -0.75
            return _resized(node, image, size, mode="cubic", cubic_coeff_a=slope, exclude_outside=is_centred)
        rows, columns = (
            weights(node, old, new, _step(node, constant(old), constant(new)).known())
            for old, new in zip(map(image.known_size, (2, 3)), size.integers(), strict=True)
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
def resize_by_filter(node: NodeDef, x: Tensor, size: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
    weigh = _FILTERS[node.choice("kernel_type", _FILTERS, "lanczos3")]

    def weights(old: int, new: int, scale: Array, shift: Array) -> Array:
        places = ((np.arange(new, dtype=FLOAT32) + np.float32(0.5)) * (1 / scale) - shift * (1 / scale))[:, None]
        width = max(1 / scale, 1) if node.flag("antialias", True) else 1
        shares = weigh(np.abs(np.arange(old, dtype=FLOAT32) + np.float32(0.5) - places) / width)
        totals = shares.sum(1, keepdims=True)
        return np.where((places < 0) | (places > old), 0, shares / np.where(totals, totals, 1))

    def resize(image: Tensor) -> Tensor:
        geometry = zip(map(image.known_size, (2, 3)), size.integers(), scales.known(), shifts.known(), strict=True)
        return _by_matrices(image, *starmap(weights, geometry))

    return on_image(node, x, 4, resize)
