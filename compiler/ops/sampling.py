"""Reading images at places that are given at run time."""

import math
from itertools import product
from typing import Any, Literal

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.indexing import require_in_range
from npulab.compiler.ops.resize import RADIUS, interpolation_weights
from npulab.compiler.ops.shapes import floating
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass

MAX_SAMPLES = 1 << 13
"""The most samples along a region's side. More come only from coordinates that are no region of any image."""


class Sampling(Op, abstract=True):
    op_class = OpClass.INDEX

    def narrowing(self) -> Narrowing:
        """Stay wide in `mixed`, since a narrow float cannot tell the pixels of a large image apart."""
        return Narrowing.RISKY


class GridSample(Sampling):
    """Samples images at a grid, whose last axis holds a place from -1 to 1 on each spatial axis, innermost first."""

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, x: TensorType, grid: TensorType) -> TensorType:
        if x.rank < 3 or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
            raise ShapeError(f"the grid {grid} does not fit {x}")
        if not all(x.shape[2:]):
            raise ShapeError(f"{x} has no pixels to sample")
        return x.with_shape((*x.shape[:2], *floating(grid).shape[1:-1]))

    def compute(self, x: Array, grid: Array) -> Array:
        pixels, sample = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
        along = [self._taps(grid[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:])]
        total = np.zeros((*grid.shape[:-1], x.shape[1]), np.result_type(x, grid))
        for corner in product(*along):
            indices, weights, inside = zip(*corner, strict=True)
            terms = pixels[sample, *indices] * np.prod(weights, 0)[..., None]
            np.add(total, terms, out=total, where=np.all(inside, 0)[..., None])  # a weight of 0 would not hide a NaN
        return np.moveaxis(total, -1, 1)

    def _taps(self, unit: Array, size: int) -> list[tuple[Array, Array, Array]]:
        """Return each neighbour of every place along one axis: its index, its weight, and whether it is inside."""
        places = (unit + 1) / 2 * (size - 1) if self.align_corners else ((unit + 1) * size - 1) / 2
        if self.mode != "cubic":  # a cubic pads each of its neighbours instead
            places = self._padded(places, size)
        radius = math.ceil(RADIUS[self.mode])
        nearest = self.mode == "nearest"
        taps = []
        for index in [np.rint(places)] if nearest else [np.floor(places) + at for at in range(1 - radius, radius + 1)]:
            weight = np.ones_like(places) if nearest else interpolation_weights(self.mode, index - places)
            source = self._padded(index, size)
            inside = (source >= 0) & (source < size)
            taps.append((np.where(inside, source, 0).astype(np.intp), weight, inside))
        return taps

    def _padded(self, places: Array, size: int) -> Any:
        if self.padding_mode == "zeros":
            return places
        low, span = (0, size - 1) if self.align_corners else (-0.5, size)
        if self.padding_mode == "reflection" and span:
            mirrored = low + span - np.abs((places - low) % (2 * span) - span)
            places = np.where((places < low) | (places > low + span), mirrored, places)
        return np.clip(places, 0, size - 1)


class RoiAlign(Sampling):
    """Pools each region (left, top, right, bottom) of the image that its index names to a fixed size."""

    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0
    mode: Literal["avg", "max"] = "avg"
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"

    def infer(self, x: TensorType, regions: TensorType, images: TensorType) -> TensorType:
        if x.rank != 4 or not all(x.shape[2:]) or images.rank != 1 or regions.shape != (images.size, 4):
            raise ShapeError(f"needs images, [regions, 4] and [regions], got {x}, {regions} and {images}")
        if min(self.output_height, self.output_width) < 1 or self.sampling_ratio < 0:
            raise ShapeError("the output's sizes must be positive, and the sampling ratio not negative")
        return floating(x).with_shape((images.size, x.shape[1], self.output_height, self.output_width))

    def compute(self, x: Array, regions: Array, images: Array) -> Array:
        require_in_range(images, len(x))
        result = np.zeros((len(regions), x.shape[1], self.output_height, self.output_width), x.dtype)
        for pooled, (left, top, right, bottom), image in zip(result, regions * self.spatial_scale, images, strict=True):
            rows, row_weights = self._taps(top, bottom, self.output_height, x.shape[2])
            columns, column_weights = self._taps(left, right, self.output_width, x.shape[3])
            terms = x[image][:, rows[..., None, None], columns] * np.multiply.outer(row_weights, column_weights)
            if terms.size:
                # ONNX takes the largest of the weighted neighbours, not of the interpolated samples.
                pooled[...] = terms.max((2, 4)) if self.mode == "max" else 4 * terms.mean((2, 4))
        return result

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[0].shape[0] if position == 2 else None

    def _taps(self, start: Any, end: Any, bins: int, size: int) -> tuple[Array, Array]:
        """Return the indices and weights of the neighbours of each bin's samples on an axis, as [bins, 2 × samples]."""
        shifted = self.coordinate_transformation_mode == "half_pixel"
        start, length = (start - 0.5, end - start) if shifted else (start, max(end - start, 1))
        if not np.isfinite(length) or (not self.sampling_ratio and length > MAX_SAMPLES):
            raise ShapeError(f"a region is {length} pixels long")
        samples = self.sampling_ratio or max(math.ceil(length / bins), 0)
        places = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)) * length / bins
        inside = (places >= -1) & (places <= size)
        share, below = np.modf(np.clip(places, 0, size - 1))
        indices = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(np.intp)
        return indices, np.hstack([(1 - share) * inside, share * inside])
