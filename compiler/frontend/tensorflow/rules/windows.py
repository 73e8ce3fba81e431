"""Convolutions and pooling."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    div,
    emit,
    emit_several,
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
from npulab.compiler.frontend.tensorflow.layouts import from_first, is_channels_last, on_image, to_first
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.rules.indexing import sliced
from npulab.compiler.frontend.tensorflow.tensors import INT64, TranslatedTensor, constant
from npulab.compiler.graph import ShapeError, UnsupportedError


def _rank(node: TensorFlowNode) -> int:
    return 5 if "3D" in node.op else 4


def _spatial(node: TensorFlowNode, name: str, given: Sequence[int] | None = None) -> list[int]:
    """An attribute has an entry for every axis, the batch and the channels too."""
    rank = _rank(node)
    entries = list(given or node.integers(name, [1] * rank if name == "dilations" else None))
    if len(entries) != rank or min(entries) < 1:
        raise ShapeError(f"its {name} must be {rank} positive numbers, got {entries}")
    if entries.pop(-1 if is_channels_last(node) else 1) != 1 or entries.pop(0) != 1:
        raise UnsupportedError(f"its {name} reach across the batch or the channels")
    return entries


def _padding(node: TensorFlowNode) -> dict[str, Any]:
    padding = node.choice("padding", ("SAME", "VALID", "EXPLICIT"))
    if padding != "EXPLICIT":
        return {"auto_pad": "SAME_UPPER"} if padding == "SAME" else {}
    if len(pads := node.integers("explicit_paddings")) != 2 * _rank(node):
        raise ShapeError(f"its explicit_paddings must be {2 * _rank(node)} numbers, got {pads}")
    pads = pads[2:-2] if is_channels_last(node) else pads[4:]
    return {"pads": pads[::2] + pads[1::2]}


def _filters(w: TranslatedTensor, rank: int) -> TranslatedTensor:
    """From [..., in, out] to [out, in, ...]."""
    if w.dims is not None and w.rank != rank:
        raise ShapeError(f"its filters must have {rank} axes, and have {w.rank}")
    return transpose(w, [rank - 1, rank - 2, *range(rank - 2)])


def _convolved(
    node: TensorFlowNode, x: TranslatedTensor, filters: TranslatedTensor, groups: int | None = None
) -> TranslatedTensor:
    """TensorFlow spells a dilation as a move of blocks to the batch and back, so both ways are offered."""
    geometry = {name: _spatial(node, name) for name in ("strides", "dilations")} | _padding(node)

    def convolve(image: TranslatedTensor, **changes: list[int]) -> TranslatedTensor:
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
def convolution(node: TensorFlowNode, x: TranslatedTensor, w: TranslatedTensor) -> TranslatedTensor:
    rank = _rank(node)
    if x.dims is None or x.rank <= rank:
        return _convolved(node, x, _filters(w, rank))
    images = reshape(x, vector(-1, part(shape_of(x), 1 - rank)))  # several batch axes
    result = _convolved(node, images, _filters(w, rank))
    return reshape(result, vector(part(shape_of(x), 0, 1 - rank), part(shape_of(result), 1)))


def _one_input_each(w: TranslatedTensor) -> TranslatedTensor:
    return _filters(reshape(w, vector(part(shape_of(w), 0, 2), 1, -1)), 4)


@translates("DepthwiseConv2dNative")
def depthwise_convolution(node: TensorFlowNode, x: TranslatedTensor, w: TranslatedTensor) -> TranslatedTensor:
    return _convolved(node, x, _one_input_each(w), w.size_of(2))


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def transposed_convolution(
    node: TensorFlowNode, shape: TranslatedTensor, w: TranslatedTensor, x: TranslatedTensor
) -> TranslatedTensor:
    rank, is_last, shape = _rank(node), is_channels_last(node), cast(shape, INT64)
    strides, dilations, padding = _spatial(node, "strides"), _spatial(node, "dilations"), _padding(node)
    has_all_axes = shape.size_of(0) == rank
    wanted = (part(shape, 1, -1) if is_last else part(shape, 2)) if has_all_axes else shape
    channels = (shape.sizes or ())[-1 if is_last else 1] if has_all_axes else None
    filters = _one_input_each(w) if node.op.startswith("Depthwise") else _filters(w, rank)
    groups = w.size_of(2) if node.op.startswith("Depthwise") else (channels or 1) // filters.size_of(1) or 1
    geometry = {"strides": strides, "dilations": dilations, "group": groups}

    def spread(image: TranslatedTensor) -> TranslatedTensor:
        reach = add(mul(sub(part(shape_of(filters), 2), 1), dilations), 1)
        covered = add(mul(sub(part(shape_of(image), 2), 1), strides), reach)
        before = constant(padding.get("pads", [0] * rank)[: rank - 2])
        if "auto_pad" in padding:
            before = div(emit("Max", sub(covered, wanted), 0), 2)
        if (after := sub(sub(covered, before), wanted)).value is not None:
            pads = before.integers() + [max(each, 0) for each in after.integers()]
            extra = [max(-each, 0) for each in after.integers()]
            return emit("ConvTranspose", image, filters, pads=pads, output_padding=extra, **geometry)
        whole = emit("ConvTranspose", image, filters, output_padding=[each - 1 for each in strides], **geometry)
        return sliced(whole, before, add(before, wanted), list(range(2, rank)))

    return on_image(node, x, rank, spread)


def _pool_geometry(
    node: TensorFlowNode, sizes: TranslatedTensor | None = None, strides: TranslatedTensor | None = None
) -> dict[str, Any]:
    kernel = _spatial(node, "ksize", sizes.integers() if sizes else None)
    return {
        "kernel_shape": kernel,
        "strides": _spatial(node, "strides", strides.integers() if strides else None),
    } | _padding(node)


def _channel_maxima(node: TensorFlowNode, x: TranslatedTensor, group: int) -> TranslatedTensor:
    if not node.integers("ksize") == node.integers("strides") == [1, 1, 1, group]:
        raise UnsupportedError("its windows reach across both the channels and the image, or overlap")

    def pool(image: TranslatedTensor) -> TranslatedTensor:
        groups = reshape(
            image, vector(size_of(image, 0), div(size_of(image, 1), group), group, part(shape_of(image), 2))
        )
        return emit("ReduceMax", groups, [2], keepdims=0)

    return on_image(node, x, 4, pool)


@translates("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pooling(
    node: TensorFlowNode,
    x: TranslatedTensor,
    sizes: TranslatedTensor | None = None,
    strides: TranslatedTensor | None = None,
) -> TranslatedTensor:
    if node.op == "MaxPool" and is_channels_last(node) and (group := node.integers("ksize")[-1]) > 1:
        return _channel_maxima(node, x, group)
    op, geometry = "MaxPool" if node.op.startswith("Max") else "AveragePool", _pool_geometry(node, sizes, strides)
    return on_image(node, x, _rank(node), lambda image: emit(op, image, **geometry))


@translates("MaxPoolWithArgmax")
def pooling_with_places(node: TensorFlowNode, x: TranslatedTensor) -> list[TranslatedTensor]:
    """ONNX numbers the elements with their channels first, and TensorFlow with them last."""
    image = to_first(x, 4)
    values, places = emit_several("MaxPool", 2, image, **_pool_geometry(node))
    channels, area = size_of(image, 1), mul(size_of(image, 2), size_of(image, 3))
    plane = div(places, area)
    index = add(mul(emit("Mod", places, area), channels), emit("Mod", plane, channels))
    if node.flag("include_batch_in_index"):
        index = add(index, mul(div(plane, channels), mul(area, channels)))
    return [from_first(values), from_first(cast(index, node.dtype("Targmax", INT64)))]


@translates("ExtractImagePatches")
def patches(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    """A convolution with filters that each pick one element of a channel's window."""
    image, (height, width) = to_first(x, 4), _spatial(node, "ksizes")
    channels, count = image.size_of(1), height * width
    picks = constant(np.tile(np.eye(count).reshape(count, 1, height, width), (channels, 1, 1, 1)), x.dtype)
    geometry = {"strides": _spatial(node, "strides"), "dilations": _spatial(node, "rates")} | _padding(node)
    by_channel = emit("Conv", image, picks, group=channels, **geometry)
    return from_first(pick(by_channel, np.arange(channels * count).reshape(channels, count).T.ravel().tolist(), 1))


@translates("Dilation2D")
def dilation(node: TensorFlowNode, x: TranslatedTensor, w: TranslatedTensor) -> TranslatedTensor:
    """The largest of the image's shifted copies, each with its filter entry added."""
    strides, rates, kernel = _spatial(node, "strides"), _spatial(node, "rates"), [w.size_of(0), w.size_of(1)]
    reach = [(size - 1) * rate for size, rate in zip(kernel, rates, strict=True)]

    def dilate(image: TranslatedTensor) -> TranslatedTensor:
        if "auto_pad" in _padding(node):
            total = emit("Max", sub(reach, emit("Mod", sub(part(shape_of(image), 2), 1), strides)), 0)
            pads = vector(0, 0, div(total, 2), 0, 0, sub(total, div(total, 2)))
            image, dims = emit("Pad", image, pads, -np.inf), image.shape
            image.dims = image.dims if image.is_static else (*dims[:2], None, None)
        ends, taps = sub(part(shape_of(image), 2), reach), []
        for row, column in np.ndindex(*kernel):
            start = constant([row * rates[0], column * rates[1]])
            seen = sliced(image, start, add(ends, start), [2, 3], constant(strides))
            taps.append(add(seen, unsqueeze(pick(pick(w, row), column), 1, 2)))
        return reduce(partial(emit, "Max"), taps)

    return on_image(node, x, 4, dilate)
