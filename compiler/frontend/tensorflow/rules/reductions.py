"""Reductions, running totals, rankings, softmax and the losses."""

import numpy as np

from npulab.compiler.frontend.tensorflow.layouts import along, from_nchw
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import BOOL, INT32, INT64
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.shapes import squeezed
from npulab.compiler.frontend.tensorflow.tensors import (
    Tensor,
    arange,
    constant,
    emit,
    emit_several,
    filled,
    shape_of,
    vector,
    where,
)

_REDUCTIONS = {
    **{op: f"Reduce{op}" for op in ("Sum", "Mean", "Max", "Min", "Prod")},
    "All": "ReduceMin",
    "Any": "ReduceMax",
    "EuclideanNorm": "ReduceL2",
}


@translates(*_REDUCTIONS)
def reduction(node: NodeDef, x: Tensor, axes: Tensor) -> Tensor:
    op, keeps = _REDUCTIONS[node.op], node.flag("keep_dims")
    if axes.value is None:
        return emit(op, x, vector(axes), keepdims=keeps, noop_with_empty_axes=1)
    if not (listed := sorted({x.axis(axis) for axis in axes.integers()})):
        return abs(x) if node.op == "EuclideanNorm" else x
    if not x.nchw:
        return emit(op, x, listed, keepdims=keeps)
    kept = along(x, listed, lambda x, axes: emit(op, x, axes, keepdims=1))
    return kept if keeps else squeezed(kept, listed)


@translates("ArgMax", "ArgMin")
def arg_extreme(node: NodeDef, x: Tensor, axis: Tensor) -> Tensor:
    def find(x: Tensor, axes: list[int]) -> Tensor:
        found = emit(node.op, x.cast(INT32) if x.dtype == BOOL else x, axis=axes[0], keepdims=1)
        return found.cast(node.dtype("output_type", INT64))

    return squeezed(along(x, [axis.integer()], find), [axis.integer()])


@translates("Softmax", "LogSoftmax")
def softmax(node: NodeDef, x: Tensor) -> Tensor:
    return from_nchw(emit(node.op, x.nchw, axis=1)) if x.nchw else emit(node.op, x, axis=-1)


@translates("Cumsum", "Cumprod")
def running_total(node: NodeDef, x: Tensor, axis: Tensor) -> Tensor:
    op = "CumSum" if node.op == "Cumsum" else "CumProd"
    return emit(op, x, axis, exclusive=node.flag("exclusive"), reverse=node.flag("reverse"))


@translates("L2Loss")
def half_of_squares(node: NodeDef, x: Tensor) -> Tensor:
    return emit("ReduceSumSquare", x.nchw or x, keepdims=0) * 0.5


@translates("TopK", "TopKV2")
def top_k(node: NodeDef, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    values, indices = emit_several("TopK", 2, x, vector(k or node.integer("k")), axis=-1)
    return [values, indices.cast(node.dtype("index_type", INT32))]


@translates("InTopK", "InTopKV2")
def in_top_k(node: NodeDef, scores: Tensor, targets: Tensor, k: Tensor | None = None) -> Tensor:
    own = emit("GatherElements", scores, targets.unsqueeze(1), axis=1)
    better = emit("ReduceSum", (scores > own).cast(INT64), [1], keepdims=0)
    return better < (k.cast(INT64) if k else node.integer("k"))


@translates("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(node: NodeDef, logits: Tensor, labels: Tensor) -> list[Tensor]:
    logs = emit("LogSoftmax", logits, axis=-1)
    if node.op.startswith("Sparse"):
        classes = labels.cast(INT64).unsqueeze(1)
        loss = emit("GatherElements", logs, classes, axis=1).reshape([-1])
        labels = classes.equals(arange(logits.size(1))).cast(logits.dtype)
    else:
        loss = emit("ReduceSum", logs * labels, [-1], keepdims=0)
    return [-loss, emit("Exp", logs) - labels]


@translates("Unique", "UniqueWithCounts")
def unique(node: NodeDef, x: Tensor) -> list[Tensor]:
    values, _, *numbers = emit_several("Unique", 4, x, sorted=0)
    values.dims, numbers[0].dims = (None,), x.dims
    return [values, *(each.cast(node.dtype("out_idx", INT32)) for each in numbers)]


def _by_segment(x: Tensor, segments: Tensor, count: Tensor, kind: str) -> Tensor:
    """Reduce the rows of each segment. Those with a negative one go to a spare row at the end, which is cut off."""
    if kind in ("Mean", "SqrtN"):
        sizes = emit("Max", _by_segment(filled(shape_of(segments), 1, x.dtype), segments, count, "Sum"), 1)
        divisor = sizes if kind == "Mean" else emit("Sqrt", sizes)
        return _by_segment(x, segments, count, "Sum") / divisor.unsqueeze(*range(1, x.rank))
    segments, count = segments.cast(INT64), count.cast(INT64)
    places = where(segments < 0, count, segments).unsqueeze(-1)
    blank = filled(vector(count + 1, shape_of(x)[segments.rank :]), _neutral(x, kind), x.dtype)
    reduction = {"Sum": "add", "Prod": "mul"}.get(kind, kind.lower())
    return emit("ScatterND", blank, places, x, reduction=reduction)[:-1]


def _neutral(x: Tensor, kind: str) -> float:
    if kind in ("Sum", "Prod"):
        return kind == "Prod"
    if x.dtype.kind in "iu":
        return int(np.iinfo(x.dtype).min if kind == "Max" else np.iinfo(x.dtype).max)
    largest = float(np.nextafter(np.array(np.inf, x.dtype), np.zeros((), x.dtype)))
    return -largest if kind == "Max" else largest


def _segment_count(segments: Tensor) -> Tensor:
    return emit("ReduceMax", emit("Concat", vector(segments), constant([-1]), axis=0), keepdims=0) + 1


@translates(*(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")))
def unsorted_segments(node: NodeDef, x: Tensor, segments: Tensor, count: Tensor) -> Tensor:
    return _by_segment(x, segments, count, node.op.removeprefix("UnsortedSegment"))


@translates(*(f"Segment{kind}" for kind in ("Sum", "Mean", "Prod", "Max", "Min")))
def sorted_segments(node: NodeDef, x: Tensor, segments: Tensor) -> Tensor:
    count, kind = _segment_count(segments), node.op.removeprefix("Segment")
    result = _by_segment(x, segments, count, kind)
    if kind not in ("Max", "Min"):
        return result
    sizes = _by_segment(filled(shape_of(segments), 1, INT64), segments, count, "Sum")
    return where(sizes.equals(0).unsqueeze(*range(1, x.rank)), 0, result)


@translates(*(f"SparseSegment{kind}{form}" for kind in ("Sum", "Mean", "SqrtN") for form in ("", "WithNumSegments")))
def sparse_segments(node: NodeDef, x: Tensor, rows: Tensor, segments: Tensor, count: Tensor | None = None) -> Tensor:
    kind = node.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _by_segment(x.take(rows), segments, count or _segment_count(segments), kind)
