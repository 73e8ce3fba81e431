"""Slices, lookups, scatters and reversals."""

from dataclasses import dataclass, field

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    END,
    add,
    cast,
    count_to,
    emit,
    filled,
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
from npulab.compiler.frontend.tensorflow.layouts import along
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.shapes import expand_dims, squeezed
from npulab.compiler.frontend.tensorflow.tensors import BOOL, INT32, INT64, TranslatedTensor, constant
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.limits import MAX_PARTS, MAX_RANK


def sliced(
    x: TranslatedTensor,
    starts: TranslatedTensor,
    ends: TranslatedTensor,
    axes: list[int],
    steps: TranslatedTensor | None = None,
) -> TranslatedTensor:
    def cut(x: TranslatedTensor, axes: list[int]) -> TranslatedTensor:
        result = emit("Slice", x, starts, ends, axes, steps)
        if x.dims is not None and any(each and each.value is None for each in (starts, ends, steps)):
            result.dims = tuple(None if axis in axes else size for axis, size in enumerate(x.dims))
        return result

    return along(x, axes, cut) if axes else x


@translates("Slice")
def window(
    node: TensorFlowNode, x: TranslatedTensor, begin: TranslatedTensor, size: TranslatedTensor
) -> TranslatedTensor:
    begin, size = cast(begin, INT64), cast(size, INT64)
    rank = begin.size_of(0) if x.dims is None else x.rank
    lengths, firsts = (each.sizes or (None,) * rank for each in (size, begin))
    rest = [False] * rank if size.value is None else (size.value == -1).tolist()
    axes = [axis for axis in range(rank) if not (rest[axis] and firsts[axis] == 0)]
    if begin.value is None and size.value is not None:
        # With lookups the result's shape is known, so a loop that moves the window can stay on the device.
        for axis in (axis for axis in axes if not rest[axis] and firsts[axis] is None):
            places = add(pick(begin, axis), count_to(constant(lengths[axis])))
            x = along(x, [axis], lambda x, at, places=places: emit("Gather", x, places, axis=at[0]))  # type: ignore[misc]
        axes = [axis for axis in axes if rest[axis] or firsts[axis] is not None]
    if not axes:
        return x
    begin, size = pick(begin, axes), pick(size, axes)
    return sliced(x, begin, emit("Where", emit("Less", size, 0), constant(END), add(begin, size)), axes)


@dataclass
class _Subscript:
    """A Python subscript by axis. Those after an ellipsis count from the end, so that the rank need not be known."""

    ranges: dict[int, int] = field(default_factory=dict)
    indices: dict[int, int] = field(default_factory=dict)
    """Each gives an axis its entry of `begin`, `end` and `strides`."""
    new_axes: list[int] = field(default_factory=list)
    """Of the result."""

    @classmethod
    def of(cls, node: TensorFlowNode, length: int) -> "_Subscript":
        ellipsis, new, shrink = (
            _bits(node, f"{mask}_mask", length) for mask in ("ellipsis", "new_axis", "shrink_axis")
        )
        if sum(ellipsis) > 1:
            raise ShapeError("it has more than one ellipsis")
        subscript, gap = cls(), ellipsis.index(True) if any(ellipsis) else length
        for entries, start, step in ((range(gap), 0, 1), (range(length - 1, gap, -1), -1, -1)):
            source = result = start
            for entry in entries:
                if new[entry]:
                    subscript.new_axes.append(result)
                else:
                    (subscript.indices if shrink[entry] else subscript.ranges)[source] = entry
                    source += step
                result += step * (new[entry] or not shrink[entry])
        return subscript


def _bits(node: TensorFlowNode, name: str, length: int) -> list[bool]:
    return [bool(node.integer(name, 0) >> bit & 1) for bit in range(length)]


@translates("StridedSlice")
def strided_slice(
    node: TensorFlowNode, x: TranslatedTensor, begin: TranslatedTensor, end: TranslatedTensor, strides: TranslatedTensor
) -> TranslatedTensor:
    begin, end, strides = (cast(each, INT64) for each in (begin, end, strides))
    if (length := strides.size_of(0)) > MAX_RANK:
        raise ShapeError(f"it has {length:,} subscripts, and at most {MAX_RANK} are possible")
    subscript, opens, closes = (
        _Subscript.of(node, length),
        *(_bits(node, f"{s}_mask", length) for s in ("begin", "end")),
    )
    steps = strides.sizes or ()
    ranges = {axis: at for axis, at in subscript.ranges.items() if not (opens[at] and closes[at] and steps[at] == 1)}
    if entries := list(ranges.values()):
        forwards = emit("Greater", strides, 0)
        first, last = (emit("Where", forwards, constant(a), b) for a, b in ((0, END), (END, -END)))
        for axis, at in ranges.items():
            if not opens[at] and steps[at] is None:  # going backwards from before the start, ONNX would take one
                is_empty = emit("Less", add(pick(begin, at), size_of(x, axis)), 0)
                is_empty = emit(
                    "And", emit("And", is_empty, emit("Not", forwards)), constant(np.arange(length) == at, BOOL)
                )
                last, end = (emit("Where", is_empty, constant(END), each) for each in (last, end))
        starts = vector(*(pick(first if opens[at] else begin, [at]) for at in entries))
        ends = vector(*(pick(last if closes[at] else end, [at]) for at in entries))
        x = sliced(x, starts, ends, list(ranges), pick(strides, entries))
    for axis, at in subscript.indices.items():
        x = _row(x, axis, pick(begin, [at]))
    x = squeezed(x, list(subscript.indices))
    if len(subscript.new_axes) == 1:
        return expand_dims(node, x, constant(subscript.new_axes[0]))
    return unsqueeze(x, *subscript.new_axes)


def _row(x: TranslatedTensor, axis: int, index: TranslatedTensor) -> TranslatedTensor:
    return along(x, [axis], lambda x, axes: emit("Gather", x, index, axis=axes[0]))


@translates("Gather", "GatherV2")
def gather(
    node: TensorFlowNode, x: TranslatedTensor, indices: TranslatedTensor, axis: TranslatedTensor | None = None
) -> TranslatedTensor:
    place, batch = x.axis(axis.integer()) if axis else 0, node.integer("batch_dims", 0)
    indices = indices if indices.dtype.name in ("int32", "int64") else cast(indices, INT64)
    if not batch:
        return _row(x, place, indices) if indices.dims and indices.rank == 1 else emit("Gather", x, indices, axis=place)
    batch += indices.rank * (batch < 0)
    between, looked_up = place - batch, indices.rank - batch
    moved = transpose(x, [*range(batch), place, *(each for each in range(batch, x.rank) if each != place)])
    found = emit("GatherND", moved, unsqueeze(cast(indices, INT64), -1), batch_dims=batch)
    middle = batch + looked_up + between
    order = [*range(batch), *range(batch + looked_up, middle), *range(batch, batch + looked_up)]
    return transpose(found, [*order, *range(middle, x.rank - 1 + looked_up)])


@translates("GatherNd")
def gather_nd(node: TensorFlowNode, x: TranslatedTensor, indices: TranslatedTensor) -> TranslatedTensor:
    return emit("GatherND", x, cast(indices, INT64))


_SCATTERS = {"Update": "none", "Add": "add", "Sub": "add", "Max": "max", "Min": "min"}


@translates(*(f"TensorScatter{kind}" for kind in _SCATTERS))
def tensor_scatter(
    node: TensorFlowNode, x: TranslatedTensor, indices: TranslatedTensor, updates: TranslatedTensor
) -> TranslatedTensor:
    kind = node.op.removeprefix("TensorScatter")
    updates = emit("Neg", updates) if kind == "Sub" else updates
    return emit("ScatterND", x, cast(indices, INT64), updates, reduction=_SCATTERS[kind])


@translates("ScatterNd")
def scatter_nd(
    node: TensorFlowNode, indices: TranslatedTensor, updates: TranslatedTensor, shape: TranslatedTensor
) -> TranslatedTensor:
    return emit("ScatterND", filled(shape, 0, updates.dtype), cast(indices, INT64), updates, reduction="add")


@translates("SparseToDense")
def sparse_to_dense(
    node: TensorFlowNode,
    indices: TranslatedTensor,
    shape: TranslatedTensor,
    values: TranslatedTensor,
    default: TranslatedTensor,
) -> TranslatedTensor:
    places = cast(indices if indices.rank == 2 else reshape(indices, [-1, 1]), INT64)
    updates = emit("Expand", values, part(shape_of(places), 0, 1))
    return emit("ScatterND", emit("Expand", default, vector(shape)), places, updates)


@translates("Where")
def true_places(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    places = emit("NonZero", x)
    places.dims = (None if x.dims is None else x.rank, None)
    return transpose(places, [1, 0])


@translates("ListDiff")
def list_diff(node: TensorFlowNode, x: TranslatedTensor, y: TranslatedTensor) -> list[TranslatedTensor]:
    """`tf.tensordot` uses it on axes."""
    kept = np.flatnonzero(~np.isin(x.known(), y.known()))
    return [constant(x.known()[kept], x.dtype), constant(kept, node.dtype("out_idx", INT32))]


@translates("ReverseV2", "Reverse")
def reverse(node: TensorFlowNode, x: TranslatedTensor, axes: TranslatedTensor) -> TranslatedTensor:
    listed = np.flatnonzero(axes.known()).tolist() if axes.dtype == BOOL else axes.integers()
    backwards = constant([-1] * len(listed))
    return sliced(x, backwards, constant([-END] * len(listed)), listed, backwards)


@translates("ReverseSequence")
def reverse_sequence(node: TensorFlowNode, x: TranslatedTensor, lengths: TranslatedTensor) -> TranslatedTensor:
    leading = [x.axis(node.integer("batch_dim", 0)), x.axis(node.integer("seq_dim"))]
    if sorted(leading) == [0, 1]:
        return emit("ReverseSequence", x, cast(lengths, INT64), batch_axis=leading[0], time_axis=leading[1])
    order = [*leading, *(axis for axis in range(x.rank) if axis not in leading)]
    done = emit("ReverseSequence", transpose(x, order), cast(lengths, INT64), batch_axis=0, time_axis=1)
    return transpose(done, np.argsort(order).tolist())


@translates("Roll")
def roll(
    node: TensorFlowNode, x: TranslatedTensor, shifts: TranslatedTensor, axes: TranslatedTensor
) -> TranslatedTensor:
    for at, axis in enumerate(axes.integers()):
        length = size_of(x, axis)
        x = _row(x, axis, emit("Mod", sub(count_to(length), pick(vector(shifts), at)), length))
    return x


@translates("MatrixBandPart")
def band(
    node: TensorFlowNode, x: TranslatedTensor, below: TranslatedTensor, above: TranslatedTensor
) -> TranslatedTensor:
    if below.integer() >= 0:
        x = emit("Trilu", x, constant(-below.integer()), upper=1)
    return emit("Trilu", x, constant(above.integer()), upper=0) if above.integer() >= 0 else x


def _main_diagonal(
    rows: TranslatedTensor, columns: TranslatedTensor, offset: TranslatedTensor | None
) -> TranslatedTensor:
    if offset and any(offset.integers()):
        raise UnsupportedError("it works on other diagonals than the main one")
    return emit("Equal", unsqueeze(count_to(rows), 1), count_to(columns))


@translates("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", "Diag")
def matrix_diag(node: TensorFlowNode, x: TranslatedTensor, *options: TranslatedTensor) -> TranslatedTensor:
    if (node.op == "Diag" and x.rank != 1) or any(each.integer() != -1 for each in options[1:3]):
        raise UnsupportedError("its result is no square matrix")
    on_diagonal = _main_diagonal(size_of(x, -1), size_of(x, -1), options[0] if options else None)
    return emit("Where", on_diagonal, unsqueeze(x, -1), options[3] if options else 0)


@translates("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag(
    node: TensorFlowNode, x: TranslatedTensor, diagonal: TranslatedTensor, offset: TranslatedTensor | None = None
) -> TranslatedTensor:
    rows = size_of(x, -2)
    by_row = emit("Pad", diagonal, vector(0, sub(rows, size_of(diagonal, -1))), None, [-1])
    return emit("Where", _main_diagonal(rows, size_of(x, -1), offset), unsqueeze(by_row, -1), x)


@translates("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(
    node: TensorFlowNode,
    x: TranslatedTensor,
    offset: TranslatedTensor | None = None,
    padding: TranslatedTensor | None = None,
) -> TranslatedTensor:
    rows, columns = size_of(x, -2), size_of(x, -1)
    _main_diagonal(rows, columns, offset)
    flat = reshape(x, vector(part(shape_of(x), 0, -2), mul(rows, columns)))
    return emit("Gather", flat, mul(count_to(emit("Min", rows, columns)), add(columns, 1)), axis=-1)


@translates("DynamicPartition")
def partition(node: TensorFlowNode, x: TranslatedTensor, owners: TranslatedTensor) -> list[TranslatedTensor]:
    numbers = range(min(node.integer("num_partitions"), MAX_PARTS))
    return [gather_nd(node, x, true_places(node, emit("Equal", owners, number))) for number in numbers]


@translates("DynamicStitch", "ParallelDynamicStitch")
def stitch(node: TensorFlowNode, *inputs: TranslatedTensor) -> TranslatedTensor:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    places, row_shape = vector(*indices), part(shape_of(parts[0]), indices[0].rank)
    rows = emit("Concat", *(reshape(each, vector(-1, row_shape)) for each in parts), axis=0)
    blank = filled(vector(add(emit("ReduceMax", places), 1), row_shape), 0, rows.dtype)
    return emit("ScatterND", blank, unsqueeze(places, 1), rows)


@translates("LowerBound", "UpperBound")
def search_sorted(node: TensorFlowNode, rows: TranslatedTensor, x: TranslatedTensor) -> TranslatedTensor:
    passed = emit("Less" if node.op == "LowerBound" else "LessOrEqual", unsqueeze(rows, 1), unsqueeze(x, 2))
    return emit("ReduceSum", cast(passed, node.dtype("out_type", INT32)), [2], keepdims=0)
