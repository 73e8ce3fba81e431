"""Ops that reshape, join, split, pad or repeat."""

from collections.abc import Sequence

from onnx import helper

from npulab.compiler.frontend.tensorflow.emitting import (
    END,
    cast,
    count_to,
    emit,
    emit_several,
    pick,
    reshape,
    size_of,
    sub,
    transpose,
    unsqueeze,
    vector,
)
from npulab.compiler.frontend.tensorflow.layouts import along, first_order, from_first, last_order, to_first
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import INT64, TranslatedTensor, constant
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.limits import MAX_PARTS


@translates("Reshape")
def reshaped(node: TensorFlowNode, x: TranslatedTensor, shape: TranslatedTensor) -> TranslatedTensor:
    result = reshape(x, vector(shape))
    if x.first and result.dims is not None:
        if x.is_static and x.dims == result.dims:
            return x
        if x.shape[1:-1] == (1,) * (x.rank - 2):  # as after global pooling, where both layouts are one
            return reshape(x.first, vector(shape))
        result.flattened = x.first if result.rank == 2 else None
    return result


def squeezed(x: TranslatedTensor, axes: Sequence[int]) -> TranslatedTensor:
    axes = sorted({x.axis(axis) for axis in axes})
    if not axes:
        return x
    if not x.first or (0 in axes and x.rank - len(axes) > 1 and x.rank - 1 not in axes):
        return emit("Squeeze", x, axes)
    rest = emit("Squeeze", x.first, [last_order(x.rank)[axis] for axis in axes])
    return rest if x.rank - 1 in axes or rest.rank < 3 else from_first(rest)


@translates("Squeeze")
def squeeze(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    if axes := node.integers("squeeze_dims", []):
        return squeezed(x, axes)
    return squeezed(x, [axis for axis, size in enumerate(x.shape) if size == 1]) if x.is_static else emit("Squeeze", x)


@translates("ExpandDims")
def expand_dims(node: TensorFlowNode, x: TranslatedTensor, axis: TranslatedTensor) -> TranslatedTensor:
    if x.first and axis.value is not None and 0 < (place := axis.integer() % (x.rank + 1)) < x.rank:
        return from_first(unsqueeze(x.first, place + 1))
    return emit("Unsqueeze", x, vector(axis))


@translates("Transpose")
def transposed(node: TensorFlowNode, x: TranslatedTensor, order: TranslatedTensor) -> TranslatedTensor:
    axes = [axis + len(order.integers()) * (axis < 0) for axis in order.integers()]
    if sorted(axes) != list(range(len(axes) if x.dims is None else x.rank)):
        raise ShapeError(f"{axes} is no order of the axes of {x.name!r}")
    x.dims = x.dims or (None,) * len(axes)
    if x.first:
        x, axes = x.first, [last_order(x.rank)[axis] for axis in axes]
    return from_first(x) if x.rank > 2 and axes == last_order(x.rank) else transpose(x, axes)


def _joined(parts: Sequence[TranslatedTensor], axis: int) -> TranslatedTensor:
    if imaged := next((each for each in parts if each.first), None):
        firsts = (to_first(each, imaged.rank) for each in parts)
        return from_first(emit("Concat", *firsts, axis=last_order(imaged.rank)[imaged.axis(axis)]))
    return emit("Concat", *parts, axis=axis)


@translates("Concat", "ConcatV2")
def concat(node: TensorFlowNode, first: TranslatedTensor, *others: TranslatedTensor) -> TranslatedTensor:
    if node.op == "Concat":
        return _joined(others, first.integer())
    return _joined([first, *others[:-1]], others[-1].integer())


@translates("Pack")
def pack(node: TensorFlowNode, first: TranslatedTensor, *others: TranslatedTensor) -> TranslatedTensor:
    axis = node.integer("axis", 0)
    return _joined([expand_dims(node, each, constant(axis)) for each in (first, *others)], axis)


def _split(x: TranslatedTensor, axis: int, count: int, sizes: TranslatedTensor | None = None) -> list[TranslatedTensor]:
    length = None if x.dims is None else x.dims[x.axis(axis)]
    if not 0 < count <= MAX_PARTS or (length and not sizes and length % count):
        raise ShapeError(f"cannot split axis {axis} of {x.name!r} into {count} equal parts")
    source, place = (x.first, last_order(x.rank)[x.axis(axis)]) if x.first else (x, axis)
    parts = emit_several("Split", count, source, sizes, axis=place, **({} if sizes else {"num_outputs": count}))
    for each in parts:
        if each.dims is None and source.dims is not None:
            each.dims = tuple(None if at == source.axis(place) else size for at, size in enumerate(source.dims))
    return [from_first(each) for each in parts] if x.first else parts


@translates("Split")
def split(node: TensorFlowNode, axis: TranslatedTensor, x: TranslatedTensor) -> list[TranslatedTensor]:
    return _split(x, axis.integer(), node.integer("num_split"))


@translates("SplitV")
def split_unevenly(
    node: TensorFlowNode, x: TranslatedTensor, sizes: TranslatedTensor, axis: TranslatedTensor
) -> list[TranslatedTensor]:
    sizes = cast(sizes, INT64)
    if sizes.value is None or -1 in sizes.value:
        rest = sub(size_of(x, axis.integer()), emit("ReduceSum", emit("Max", sizes, 0), keepdims=0))
        sizes = emit("Where", emit("Less", sizes, 0), rest, sizes)
    return _split(x, axis.integer(), node.integer("num_split"), sizes)


@translates("Unpack")
def unpack(node: TensorFlowNode, x: TranslatedTensor) -> list[TranslatedTensor]:
    axis = node.integer("axis", 0)
    return [squeezed(each, [axis]) for each in _split(x, axis, node.integer("num"))]


def padded(
    x: TranslatedTensor, paddings: TranslatedTensor, fill: TranslatedTensor | None = None, mode: str = "constant"
) -> TranslatedTensor:
    """`paddings` has a row for each axis."""
    rows = pick(paddings, first_order(x.rank)) if x.first else paddings
    result = emit("Pad", x.first or x, vector(transpose(rows, [1, 0])), fill, mode=mode)
    if result.dims is None and x.dims is not None:
        result.dims = (None,) * x.rank
    return from_first(result) if x.first else result


@translates("Pad", "PadV2")
def pad(
    node: TensorFlowNode, x: TranslatedTensor, paddings: TranslatedTensor, fill: TranslatedTensor | None = None
) -> TranslatedTensor:
    return padded(x, paddings, fill)


@translates("MirrorPad")
def mirror_pad(node: TensorFlowNode, x: TranslatedTensor, paddings: TranslatedTensor) -> TranslatedTensor:
    if node.choice("mode", ("REFLECT", "SYMMETRIC")) == "REFLECT":
        return padded(x, paddings, mode="reflect")

    def mirrored(x: TranslatedTensor, axes: list[int]) -> TranslatedTensor:
        for axis, (before, after) in zip(axes, paddings.known().tolist(), strict=True):
            head = [emit("Slice", x, [before - 1], [-END], [axis], [-1])] if before else []
            tail = [emit("Slice", x, [-1], [-after - 1], [axis], [-1])] if after else []
            x = emit("Concat", *head, x, *tail, axis=axis) if head or tail else x
        return x

    return along(x, range(len(paddings.known())), mirrored)


@translates("Tile")
def tile(node: TensorFlowNode, x: TranslatedTensor, multiples: TranslatedTensor) -> TranslatedTensor:
    counts = cast(multiples, INT64)
    result = emit("Tile", x.first, pick(counts, first_order(x.rank))) if x.first else emit("Tile", x, counts)
    if x.dims is not None and not result.is_static and (known := counts.sizes):
        dims = [None if None in (size, count) else size * count for size, count in zip(x.dims, known, strict=True)]  # type: ignore[operator]
        result.dims = tuple(dims[axis] for axis in (first_order(x.rank) if x.first else range(x.rank)))
    return from_first(result) if x.first else result


@translates("BroadcastTo")
def broadcast_to(node: TensorFlowNode, x: TranslatedTensor, shape: TranslatedTensor) -> TranslatedTensor:
    return emit("Expand", x, cast(shape, INT64))


@translates("BroadcastArgs")
def broadcast_args(node: TensorFlowNode, first: TranslatedTensor, second: TranslatedTensor) -> TranslatedTensor:
    rank = max(first.size_of(0), second.size_of(0))
    a, b = (emit("Pad", each, [rank - each.size_of(0), 0], 1) for each in (first, second))
    return emit("Where", emit("Equal", a, 1), b, a)


@translates("InvertPermutation")
def invert_permutation(node: TensorFlowNode, order: TranslatedTensor) -> TranslatedTensor:
    return emit("ScatterElements", order, order, cast(count_to(size_of(order, 0)), order.dtype))


@translates("Bitcast")
def bitcast(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    if (dtype := node.dtype("type")).itemsize != x.dtype.itemsize:
        raise UnsupportedError("it changes the size of an element")
    return emit("BitCast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
