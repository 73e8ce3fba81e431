"""Ops that reshape, join, split, pad or repeat."""

from collections.abc import Sequence

from onnx import helper

from npulab.compiler.frontend.tensorflow.layouts import along, from_nchw, nchw_order, nhwc_order, to_nchw
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import INT64
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import END, Tensor, arange, constant, emit, emit_several, vector, where
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.limits import MAX_PARTS


@translates("Reshape")
def reshaped(node: NodeDef, x: Tensor, shape: Tensor) -> Tensor:
    result = x.reshape(vector(shape))
    if x.nchw and result.dims is not None:
        if x.is_static and x.dims == result.dims:
            return x
        if x.shape[1:-1] == (1,) * (x.rank - 2):  # as after global pooling, where both layouts are one
            return x.nchw.reshape(vector(shape))
        result.flattened = x.nchw if result.rank == 2 else None
    return result


def squeezed(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = sorted({x.axis(axis) for axis in axes})
    if not axes:
        return x
    if not x.nchw or (0 in axes and x.rank - len(axes) > 1 and x.rank - 1 not in axes):
        return emit("Squeeze", x, axes)
    rest = emit("Squeeze", x.nchw, [nhwc_order(x.rank)[axis] for axis in axes])
    return rest if x.rank - 1 in axes or rest.rank < 3 else from_nchw(rest)


@translates("Squeeze")
def squeeze(node: NodeDef, x: Tensor) -> Tensor:
    if axes := node.integers("squeeze_dims", []):
        return squeezed(x, axes)
    return squeezed(x, [axis for axis, size in enumerate(x.shape) if size == 1]) if x.is_static else emit("Squeeze", x)


@translates("ExpandDims")
def expand_dims(node: NodeDef, x: Tensor, axis: Tensor) -> Tensor:
    if x.nchw and axis.value is not None and 0 < (place := axis.integer() % (x.rank + 1)) < x.rank:
        return from_nchw(x.nchw.unsqueeze(place + 1))
    return emit("Unsqueeze", x, vector(axis))


@translates("Transpose")
def transposed(node: NodeDef, x: Tensor, order: Tensor) -> Tensor:
    axes = [axis + len(order.integers()) * (axis < 0) for axis in order.integers()]
    if sorted(axes) != list(range(len(axes) if x.dims is None else x.rank)):
        raise ShapeError(f"{axes} is no order of the axes of {x.name!r}")
    x.dims = x.dims or (None,) * len(axes)
    if x.nchw:
        x, axes = x.nchw, [nhwc_order(x.rank)[axis] for axis in axes]
    return from_nchw(x) if x.rank > 2 and axes == nhwc_order(x.rank) else x.transpose(axes)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    if imaged := next((each for each in parts if each.nchw), None):
        firsts = (to_nchw(each, imaged.rank) for each in parts)
        return from_nchw(emit("Concat", *firsts, axis=nhwc_order(imaged.rank)[imaged.axis(axis)]))
    return emit("Concat", *parts, axis=axis)


@translates("Concat", "ConcatV2")
def concat(node: NodeDef, first: Tensor, *others: Tensor) -> Tensor:
    if node.op == "Concat":
        return _joined(others, first.integer())
    return _joined([first, *others[:-1]], others[-1].integer())


@translates("Pack")
def pack(node: NodeDef, first: Tensor, *others: Tensor) -> Tensor:
    axis = node.integer("axis", 0)
    return _joined([expand_dims(node, each, constant(axis)) for each in (first, *others)], axis)


def _split(x: Tensor, axis: int, count: int, sizes: Tensor | None = None) -> list[Tensor]:
    length = None if x.dims is None else x.dims[x.axis(axis)]
    if not 0 < count <= MAX_PARTS or (length and not sizes and length % count):
        raise ShapeError(f"cannot split axis {axis} of {x.name!r} into {count} equal parts")
    source, place = (x.nchw, nhwc_order(x.rank)[x.axis(axis)]) if x.nchw else (x, axis)
    parts = emit_several("Split", count, source, sizes, axis=place, **({} if sizes else {"num_outputs": count}))
    for each in parts:
        if each.dims is None and source.dims is not None:
            each.dims = tuple(None if at == source.axis(place) else size for at, size in enumerate(source.dims))
    return [from_nchw(each) for each in parts] if x.nchw else parts


@translates("Split")
def split(node: NodeDef, axis: Tensor, x: Tensor) -> list[Tensor]:
    return _split(x, axis.integer(), node.integer("num_split"))


@translates("SplitV")
def split_unevenly(node: NodeDef, x: Tensor, sizes: Tensor, axis: Tensor) -> list[Tensor]:
    sizes = sizes.cast(INT64)
    if sizes.value is None or -1 in sizes.value:
        rest = x.size(axis.integer()) - emit("ReduceSum", emit("Max", sizes, 0), keepdims=0)
        sizes = where(sizes < 0, rest, sizes)
    return _split(x, axis.integer(), node.integer("num_split"), sizes)


@translates("Unpack")
def unpack(node: NodeDef, x: Tensor) -> list[Tensor]:
    axis = node.integer("axis", 0)
    return [squeezed(each, [axis]) for each in _split(x, axis, node.integer("num"))]


@translates("Pad", "PadV2")
def pad(node: NodeDef, x: Tensor, paddings: Tensor, fill: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    """Pad `x` by `paddings`, which has a row for each axis."""
    rows = paddings.take(nchw_order(x.rank)) if x.nchw else paddings
    result = emit("Pad", x.nchw or x, vector(rows.transpose([1, 0])), fill, mode=mode)
    if result.dims is None and x.dims is not None:
        result.dims = (None,) * x.rank
    return from_nchw(result) if x.nchw else result


@translates("MirrorPad")
def mirror_pad(node: NodeDef, x: Tensor, paddings: Tensor) -> Tensor:
    if node.choice("mode", ("REFLECT", "SYMMETRIC")) == "REFLECT":
        return pad(node, x, paddings, mode="reflect")

    def mirrored(x: Tensor, axes: list[int]) -> Tensor:
        for axis, (before, after) in zip(axes, paddings.known().tolist(), strict=True):
            head = [emit("Slice", x, [before - 1], [-END], [axis], [-1])] if before else []
            tail = [emit("Slice", x, [-1], [-after - 1], [axis], [-1])] if after else []
            x = emit("Concat", *head, x, *tail, axis=axis) if head or tail else x
        return x

    return along(x, range(len(paddings.known())), mirrored)


@translates("Tile")
def tile(node: NodeDef, x: Tensor, multiples: Tensor) -> Tensor:
    counts = multiples.cast(INT64)
    result = emit("Tile", x.nchw, counts.take(nchw_order(x.rank))) if x.nchw else emit("Tile", x, counts)
    if x.dims is not None and not result.is_static and (known := counts.sizes):
        dims = [None if None in (size, count) else size * count for size, count in zip(x.dims, known, strict=True)]  # type: ignore[operator]
        result.dims = tuple(dims[axis] for axis in (nchw_order(x.rank) if x.nchw else range(x.rank)))
    return from_nchw(result) if x.nchw else result


@translates("BroadcastTo")
def broadcast_to(node: NodeDef, x: Tensor, shape: Tensor) -> Tensor:
    return emit("Expand", x, shape.cast(INT64))


@translates("BroadcastArgs")
def broadcast_args(node: NodeDef, first: Tensor, second: Tensor) -> Tensor:
    rank = max(first.known_size(0), second.known_size(0))
    a, b = (emit("Pad", each, [rank - each.known_size(0), 0], 1) for each in (first, second))
    return where(a.equals(1), b, a)


@translates("InvertPermutation")
def invert_permutation(node: NodeDef, order: Tensor) -> Tensor:
    return emit("ScatterElements", order, order, arange(order.size(0)).cast(order.dtype))


@translates("Bitcast")
def bitcast(node: NodeDef, x: Tensor) -> Tensor:
    if (dtype := node.dtype("type")).itemsize != x.dtype.itemsize:
        raise UnsupportedError("it changes the size of an element")
    return emit("BitCast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
