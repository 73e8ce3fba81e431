"""The ops on boxes that detectors end with."""

from itertools import product

import numpy as np

from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import FLOAT32, INT32, INT64
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, constant, emit, vector, where
from npulab.compiler.graph import UnsupportedError


@translates("CropAndResize")
def crop_and_resize(node: NodeDef, x: Tensor, boxes: Tensor, owners: Tensor, size: Tensor) -> Tensor:
    """Look each new pixel's neighbours up among the pixels of all the images, listed as rows."""
    is_nearest = node.choice("method", ("bilinear", "nearest"), "bilinear") == "nearest"
    x.dims = x.dims or (None,) * 4
    taps, inside = [], []
    for axis, count in enumerate(size.integers()):
        last = (x.size(axis + 1) - 1).cast(FLOAT32)
        start, stop = (boxes.take(axis + side, 1).reshape([-1, 1, 1, 1]) for side in (0, 2))
        steps = constant(np.arange(count).reshape((1, count, 1, 1) if axis == 0 else (1, 1, count, 1)), FLOAT32)
        places = (start + stop) * 0.5 * last
        if count > 1:
            places = start * last + steps * ((stop - start) * last / (count - 1))
        inside.append((places >= 0) & (places <= last))
        places = emit("Min", emit("Max", places, 0), last)
        low = emit("Floor", places + 0.5 if is_nearest else places)
        share = places - low
        taps.append([(low, constant(1, FLOAT32))] if is_nearest else [(low, 1 - share), (emit("Ceil", places), share)])
    pixels = x.cast(FLOAT32).reshape(vector(-1, x.size(3)))
    top, total = owners.cast(INT64).reshape([-1, 1, 1, 1]) * x.size(1), constant(0, FLOAT32)
    for (row, row_share), (column, column_share) in product(*taps):
        index = (top + row.cast(INT64)) * x.size(2) + column.cast(INT64)
        total = total + pixels.take(emit("Squeeze", index, [3])) * (row_share * column_share)
    return where(emit("And", *inside), total, node.real("extrapolation_value", 0.0))


@translates("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in range(2, 6)))
def suppression(node: NodeDef, boxes: Tensor, scores: Tensor, most: Tensor, *thresholds: Tensor) -> list[Tensor]:
    if len(thresholds) > 2 and thresholds[2].known().any():
        raise UnsupportedError("it suppresses softly")
    given = thresholds[:2] or [constant(node.real("iou_threshold", 0.5), FLOAT32)]
    limits = [each.cast(FLOAT32).reshape([1]) for each in given]
    batched = boxes.cast(FLOAT32).unsqueeze(0), scores.cast(FLOAT32).unsqueeze(0, 1)
    kept = emit("NonMaxSuppression", *batched, vector(most), *limits).take(2, 1)
    results = [kept.cast(INT32)]
    if node.op.endswith("5"):
        results.append(emit("Gather", scores, kept))
    count = kept.size(0)
    if node.flag("pad_to_max_output_size"):
        results = [emit("Pad", each, vector(0, most.cast(INT64) - count)) for each in results]
    return [*results, count.cast(INT32)]
