"""Reductions, running totals, rankings, softmax and the losses."""

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    count_to,
    div,
    emit,
    emit_several,
    filled,
    mul,
    part,
    reshape,
    shape_of,
    size_of,
    sub,
    unsqueeze,
    vector,
)
from npulab.compiler.frontend.tensorflow.layouts import along, from_first
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.shapes import squeezed
from npulab.compiler.frontend.tensorflow.tensors import BOOL, INT32, INT64, TranslatedTensor, constant

_REDUCTIONS = {
    **{op: f"Reduce{op}" for op in ("Sum", "Mean", "Max", "Min", "Prod")},
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "EuclideanNorm": "ReduceL2",
}


@translates(*_REDUCTIONS)
def reduction(node: TensorFlowNode, x: TranslatedTensor, axes: TranslatedTensor) -> TranslatedTensor:
    op, keeps = _REDUCTIONS[node.op], node.flag("keep_dims")
    if axes.value is None:
        return emit(op, x, vector(axes), keepdims=keeps, noop_with_empty_axes=1)
    if not (listed := sorted({x.axis(axis) for axis in axes.integers()})):
        return emit("Abs", x) if node.op == "EuclideanNorm" else x
    if not x.first:
        return emit(op, x, listed, keepdims=keeps)
    kept = along(x, listed, lambda x, axes: emit(op, x, axes, keepdims=1))
    return kept if keeps else squeezed(kept, listed)


@translates("ArgMax", "ArgMin")
def arg_extreme(node: TensorFlowNode, x: TranslatedTensor, axis: TranslatedTensor) -> TranslatedTensor:
    def find(x: TranslatedTensor, axes: list[int]) -> TranslatedTensor:
        found = emit(node.op, cast(x, INT32) if x.dtype == BOOL else x, axis=axes[0], keepdims=1)
        return cast(found, node.dtype("output_type", INT64))

    return squeezed(along(x, [axis.integer()], find), [axis.integer()])


@translates("Softmax", "LogSoftmax")
def softmax(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return from_first(emit(node.op, x.first, axis=1)) if x.first else emit(node.op, x, axis=-1)


@translates("Cumsum")
def running_sum(node: TensorFlowNode, x: TranslatedTensor, axis: TranslatedTensor) -> TranslatedTensor:
    return emit("CumSum", x, axis, exclusive=node.flag("exclusive"), reverse=node.flag("reverse"))


@translates("Cumprod")
def running_product(node: TensorFlowNode, x: TranslatedTensor, axis: TranslatedTensor) -> TranslatedTensor:
    return emit("CumProd", x, axis, exclusive=node.flag("exclusive"), reverse=node.flag("reverse"))


@translates("L2Loss")
def half_of_squares(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return mul(emit("ReduceSumSquare", x.first or x, keepdims=0), 0.5)


@translates("TopK", "TopKV2")
def top_k(node: TensorFlowNode, x: TranslatedTensor, k: TranslatedTensor | None = None) -> list[TranslatedTensor]:
    values, indices = emit_several("TopK", 2, x, vector(k or node.integer("k")), axis=-1)
    return [values, cast(indices, node.dtype("index_type", INT32))]


@translates("InTopK", "InTopKV2")
def in_top_k(
    node: TensorFlowNode, scores: TranslatedTensor, targets: TranslatedTensor, k: TranslatedTensor | None = None
) -> TranslatedTensor:
    own = emit("GatherElements", scores, unsqueeze(targets, 1), axis=1)
    better = emit("ReduceSum", cast(emit("Greater", scores, own), INT64), [1], keepdims=0)
    return emit("Less", better, cast(k, INT64) if k else node.integer("k"))


@translates("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(node: TensorFlowNode, logits: TranslatedTensor, labels: TranslatedTensor) -> list[TranslatedTensor]:
    logs = emit("LogSoftmax", logits, axis=-1)
    if node.op.startswith("Sparse"):
        classes = unsqueeze(cast(labels, INT64), 1)
        loss = reshape(emit("GatherElements", logs, classes, axis=1), [-1])
        labels = cast(emit("Equal", classes, count_to(size_of(logits, 1))), logits.dtype)
    else:
        loss = emit("ReduceSum", mul(logs, labels), [-1], keepdims=0)
    return [emit("Neg", loss), sub(emit("Exp", logs), labels)]


@translates("Unique", "UniqueWithCounts")
def unique(node: TensorFlowNode, x: TranslatedTensor) -> list[TranslatedTensor]:
    values, _, *numbers = emit_several("Unique", 4, x, sorted=0)
    values.dims, numbers[0].dims = (None,), x.dims
    return [values, *(cast(each, node.dtype("out_idx", INT32)) for each in numbers)]


def _by_segment(
    x: TranslatedTensor, segments: TranslatedTensor, count: TranslatedTensor, kind: str
) -> TranslatedTensor:
    """Rows with a negative segment go to a spare one at the end, which is cut off."""
    if kind in ("Mean", "SqrtN"):
        sizes = emit("Max", _by_segment(filled(shape_of(segments), 1, x.dtype), segments, count, "Sum"), 1)
        divisor = sizes if kind == "Mean" else emit("Sqrt", sizes)
        return div(_by_segment(x, segments, count, "Sum"), unsqueeze(divisor, *range(1, x.rank)))
    segments, count = cast(segments, INT64), cast(count, INT64)
    places = unsqueeze(emit("Where", emit("Less", segments, 0), count, segments), -1)
    blank = filled(vector(add(count, 1), part(shape_of(x), segments.rank)), _neutral(x, kind), x.dtype)
    reduction = {"Sum": "add", "Prod": "mul"}.get(kind, kind.lower())
    return part(emit("ScatterND", blank, places, x, reduction=reduction), 0, -1)


def _neutral(x: TranslatedTensor, kind: str) -> float:
    if kind in ("Sum", "Prod"):
        return kind == "Prod"
    if x.dtype.kind in "iu":
        return int(np.iinfo(x.dtype).min if kind == "Max" else np.iinfo(x.dtype).max)
    largest = float(np.nextafter(np.array(np.inf, x.dtype), np.zeros((), x.dtype)))
    return -largest if kind == "Max" else largest


def _segment_count(segments: TranslatedTensor) -> TranslatedTensor:
    return add(emit("ReduceMax", emit("Concat", vector(segments), constant([-1]), axis=0), keepdims=0), 1)


@translates(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")))
def unsorted_segments(
    node: TensorFlowNode, x: TranslatedTensor, segments: TranslatedTensor, count: TranslatedTensor
) -> TranslatedTensor:
    return _by_segment(x, segments, count, node.op.removeprefix("UnsortedSegment"))


@translates(*(f"Segment{kind}" for kind in ("Sum", "Mean", "Prod", "Max", "Min")))
def sorted_segments(node: TensorFlowNode, x: TranslatedTensor, segments: TranslatedTensor) -> TranslatedTensor:
    count, kind = _segment_count(segments), node.op.removeprefix("Segment")
    result = _by_segment(x, segments, count, kind)
    if kind not in ("Max", "Min"):
        return result
    sizes = _by_segment(filled(shape_of(segments), 1, INT64), segments, count, "Sum")
    return emit("Where", unsqueeze(emit("Equal", sizes, 0), *range(1, x.rank)), 0, result)


@translates(*(f"SparseSegment{kind}{form}" for kind in ("Sum", "Mean", "SqrtN") for form in ("", "WithNumSegments")))
def sparse_segments(
    node: TensorFlowNode,
    x: TranslatedTensor,
    rows: TranslatedTensor,
    segments: TranslatedTensor,
    count: TranslatedTensor | None = None,
) -> TranslatedTensor:
    kind = node.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _by_segment(emit("Gather", x, rows, axis=0), segments, count or _segment_count(segments), kind)
