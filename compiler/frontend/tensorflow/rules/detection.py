"""The ops on boxes that detectors end with."""

from itertools import product

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    div,
    emit,
    mul,
    pick,
    reshape,
    size_of,
    sub,
    unsqueeze,
    vector,
)
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import FLOAT32, INT32, INT64, TranslatedTensor, constant
from npulab.compiler.graph import UnsupportedError


@translates("CropAndResize")
def crop_and_resize(
    node: TensorFlowNode, x: TranslatedTensor, boxes: TranslatedTensor, owners: TranslatedTensor, size: TranslatedTensor
) -> TranslatedTensor:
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
def suppression(
    node: TensorFlowNode,
    boxes: TranslatedTensor,
    scores: TranslatedTensor,
    most: TranslatedTensor,
    *thresholds: TranslatedTensor,
) -> list[TranslatedTensor]:
    if len(thresholds) > 2 and thresholds[2].known().any():
        raise UnsupportedError("it suppresses softly")
    limits = [
        reshape(cast(each, FLOAT32), [1])
        for each in thresholds[:2] or [constant(node.real("iou_threshold", 0.5), FLOAT32)]
    ]
    batched = unsqueeze(cast(boxes, FLOAT32), 0), unsqueeze(cast(scores, FLOAT32), 0, 1)
    kept = pick(emit("NonMaxSuppression", *batched, vector(most), *limits), 2, 1)
    results = [cast(kept, INT32)]
    if node.op.endswith("5"):
        results.append(emit("Gather", scores, kept))
    count = size_of(kept, 0)
    if node.flag("pad_to_max_output_size"):
        results = [emit("Pad", each, vector(0, sub(cast(most, INT64), count))) for each in results]
    return [*results, cast(count, INT32)]
