"""Convolutions and pooling."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from npulab.compiler.frontend.tensorflow.layouts import from_nchw, is_channels_last, on_image, to_nchw
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import INT64
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.indexing import sliced
from npulab.compiler.frontend.tensorflow.tensors import Tensor, constant, emit, emit_several, shape_of, vector
from npulab.compiler.graph import ShapeError, UnsupportedError


def _rank(node: NodeDef) -> int:
    return 5 if "3D" in node.op else 4


def _spatial(node: NodeDef, name: str, given: Sequence[int] | None = None) -> list[int]:
    """Return the spatial entries of an attribute that also has one for the batch and one for the channels."""
    rank = _rank(node)
    entries = list(given or node.integers(name, [1] * rank if name == "dilations" else None))
    if len(entries) != rank or min(entries) < 1:
        raise ShapeError(f"its {name} must be {rank} positive numbers, got {entries}")
    if entries.pop(-1 if is_channels_last(node) else 1) != 1 or entries.pop(0) != 1:
        raise UnsupportedError(f"its {name} reach across the batch or the channels")
    return entries


def _padding(node: NodeDef) -> dict[str, Any]:
    padding = node.choice("padding", ("SAME", "VALID", "EXPLICIT"))
    if padding != "EXPLICIT":
        return {"auto_pad": "SAME_UPPER"} if padding == "SAME" else {}
    if len(pads := node.integers("explicit_paddings")) != 2 * _rank(node):
        raise ShapeError(f"its explicit_paddings must be {2 * _rank(node)} numbers, got {pads}")
    pads = pads[2:-2] if is_channels_last(node) else pads[4:]
    return {"pads": pads[::2] + pads[1::2]}


def _filters(w: Tensor, rank: int) -> Tensor:
    """Transpose filters from [..., in, out] to [out, in, ...]."""
    if w.dims is not None and w.rank != rank:
        raise ShapeError(f"its filters must have {rank} axes, and have {w.rank}")
    return w.transpose([rank - 1, rank - 2, *range(rank - 2)])


def _convolved(node: NodeDef, x: Tensor, filters: Tensor, groups: int | None = None) -> Tensor:
    """Add a Conv. After a SpaceToBatch, by which TensorFlow spells a dilation, offer the dilated one too."""
    geometry = {name: _spatial(node, name) for name in ("strides", "dilations")} | _padding(node)

    def convolve(image: Tensor, **changes: list[int]) -> Tensor:
        channels, taken = image.shape[1], filters.shape[1]
        group = groups or (channels // taken if channels and taken else 1)
        return emit("Conv", image, filters, group=max(group, 1), **geometry | changes)

    result = on_image(node, x, _rank(node), convolve)
    is_plain = is_channels_last(node) and all(set(each) == {1} for each in geometry.values()) and not _padding(node)
    if x.interleaved and is_plain:
        whole, blocks = x.interleaved
        result.interleaved = convolve(whole, dilations=blocks), blocks
    return result


@translates("Conv2D", "Conv3D")
def convolution(node: NodeDef, x: Tensor, w: Tensor) -> Tensor:
    rank = _rank(node)
    if x.dims is None or x.rank <= rank:
        return _convolved(node, x, _filters(w, rank))
    images = x.reshape(vector(-1, shape_of(x)[1 - rank :]))  # several batch axes
    result = _convolved(node, images, _filters(w, rank))
    return result.reshape(vector(shape_of(x)[: 1 - rank], shape_of(result)[1:]))


def _one_input_each(w: Tensor) -> Tensor:
    return _filters(w.reshape(vector(shape_of(w)[:2], 1, -1)), 4)


@translates("DepthwiseConv2dNative")
def depthwise_convolution(node: NodeDef, x: Tensor, w: Tensor) -> Tensor:
    return _convolved(node, x, _one_input_each(w), w.known_size(2))


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(node: NodeDef, shape: Tensor, w: Tensor, x: Tensor) -> Tensor:
    rank, is_last, shape = _rank(node), is_channels_last(node), shape.cast(INT64)
    strides, dilations, padding = _spatial(node, "strides"), _spatial(node, "dilations"), _padding(node)
    has_all_axes = shape.known_size(0) == rank
    wanted = (shape[1:-1] if is_last else shape[2:]) if has_all_axes else shape
    channels = (shape.sizes or ())[-1 if is_last else 1] if has_all_axes else None
    filters = _one_input_each(w) if node.op.startswith("Depthwise") else _filters(w, rank)
    groups = w.known_size(2) if node.op.startswith("Depthwise") else (channels or 1) // filters.known_size(1) or 1
    geometry = {"strides": strides, "dilations": dilations, "group": groups}

    def spread(image: Tensor) -> Tensor:
        reach = (shape_of(filters)[2:] - 1) * dilations + 1
        covered = (shape_of(image)[2:] - 1) * strides + reach
        before = constant(padding.get("pads", [0] * rank)[: rank - 2])
        if "auto_pad" in padding:
            before = emit("Max", covered - wanted, 0) / 2
        if (after := covered - before - wanted).value is not None:
            pads = before.integers() + [max(each, 0) for each in after.integers()]
            extra = [max(-each, 0) for each in after.integers()]
            return emit("ConvTranspose", image, filters, pads=pads, output_padding=extra, **geometry)
        whole = emit("ConvTranspose", image, filters, output_padding=[each - 1 for each in strides], **geometry)
        return sliced(whole, before, before + wanted, list(range(2, rank)))

    return on_image(node, x, rank, spread)


def _pool_geometry(node: NodeDef, sizes: Tensor | None = None, strides: Tensor | None = None) -> dict[str, Any]:
    kernel = _spatial(node, "ksize", sizes.integers() if sizes else None)
    steps = _spatial(node, "strides", strides.integers() if strides else None)
    return {"kernel_shape": kernel, "strides": steps} | _padding(node)


def _channel_maxima(node: NodeDef, x: Tensor, group: int) -> Tensor:
    if not node.integers("ksize") == node.integers("strides") == [1, 1, 1, group]:
        raise UnsupportedError("its windows reach across both the channels and the image, or overlap")

    def pool(image: Tensor) -> Tensor:
        groups = image.reshape(vector(image.size(0), image.size(1) / group, group, shape_of(image)[2:]))
        return emit("ReduceMax", groups, [2], keepdims=0)

    return on_image(node, x, 4, pool)


@translates("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pooling(node: NodeDef, x: Tensor, sizes: Tensor | None = None, strides: Tensor | None = None) -> Tensor:
    if node.op == "MaxPool" and is_channels_last(node) and (group := node.integers("ksize")[-1]) > 1:
        return _channel_maxima(node, x, group)
    op, geometry = "MaxPool" if node.op.startswith("Max") else "AveragePool", _pool_geometry(node, sizes, strides)
    return on_image(node, x, _rank(node), lambda image: emit(op, image, **geometry))


@translates("MaxPoolWithArgmax")
def pooling_with_places(node: NodeDef, x: Tensor) -> list[Tensor]:
    """Pool, and renumber the indices: ONNX counts with the channels first, and TensorFlow with them last."""
    image = to_nchw(x, 4)
    values, places = emit_several("MaxPool", 2, image, **_pool_geometry(node))
    channels, area = image.size(1), image.size(2) * image.size(3)
    plane = places / area
    index = emit("Mod", places, area) * channels + emit("Mod", plane, channels)
    if node.flag("include_batch_in_index"):
        index = index + plane / channels * (area * channels)
    return [from_nchw(values), from_nchw(index.cast(node.dtype("Targmax", INT64)))]


@translates("ExtractImagePatches")
def patches(node: NodeDef, x: Tensor) -> Tensor:
    """Extract patches by a convolution, with filters that each pick one element of a channel's window."""
    image, (height, width) = to_nchw(x, 4), _spatial(node, "ksizes")
    channels, count = image.known_size(1), height * width
    picks = constant(np.tile(np.eye(count).reshape(count, 1, height, width), (channels, 1, 1, 1)), x.dtype)
    geometry = {"strides": _spatial(node, "strides"), "dilations": _spatial(node, "rates")} | _padding(node)
    by_channel = emit("Conv", image, picks, group=channels, **geometry)
    return from_nchw(by_channel.take(np.arange(channels * count).reshape(channels, count).T.ravel().tolist(), 1))


@translates("Dilation2D")
def dilation(node: NodeDef, x: Tensor, w: Tensor) -> Tensor:
    """Take the largest of the image's shifted copies, each with its filter entry added."""
    strides, rates, kernel = _spatial(node, "strides"), _spatial(node, "rates"), [w.known_size(0), w.known_size(1)]
    reach = [(size - 1) * rate for size, rate in zip(kernel, rates, strict=True)]

    def dilate(image: Tensor) -> Tensor:
        if "auto_pad" in _padding(node):
            total = emit("Max", reach - emit("Mod", shape_of(image)[2:] - 1, strides), 0)
            pads = vector(0, 0, total / 2, 0, 0, total - total / 2)
            image, dims = emit("Pad", image, pads, -np.inf), image.shape
            image.dims = image.dims if image.is_static else (*dims[:2], None, None)
        ends, taps = shape_of(image)[2:] - reach, []
        for row, column in np.ndindex(*kernel):
            start = constant([row * rates[0], column * rates[1]])
            seen = sliced(image, start, ends + start, [2, 3], constant(strides))
            taps.append(seen + w.take(row).take(column).unsqueeze(1, 2))
        return reduce(partial(emit, "Max"), taps)

    return on_image(node, x, 4, dilate)
