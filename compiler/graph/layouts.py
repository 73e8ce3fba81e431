"""How an op says which layouts its kernel takes, and the rules that many ops share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from npulab.simulator.program.tensors import BLOCKED, Layout, Shape, TensorType, is_float

IMAGE_RANK = 4
CHANNELS = 1


@dataclass(frozen=True)
class Choice:
    """ND or one of `blocked`, as the builder finds best. A node's operands with equal choices get one layout."""

    blocked: tuple[Layout, ...] = BLOCKED
    group: int = 0
    """A number that tells apart choices that are made independently."""


Layouts: TypeAlias = Sequence[Layout | Choice]
"""An entry for each input that is present, and then for each output."""
Types: TypeAlias = Sequence[TensorType]

ANY_IMAGE = Choice((Layout.NC1HWC0,))


def plain(inputs: Types, outputs: Types) -> Layouts:
    return [Layout.ND] * (len(inputs) + len(outputs))


def images(inputs: Types, outputs: Types, layout: Layout | Choice = ANY_IMAGE) -> Layouts:
    """The operands of rank 4 get `layout`. The others, such as a value for each channel, are ND."""
    return [layout if type.rank == IMAGE_RANK else Layout.ND for type in (*inputs, *outputs)]


def beside_channels(inputs: Types, outputs: Types, axes: Iterable[int]) -> Layouts:
    """For an op that works along `axes` of its first input: ND, or NC1HWC0 if it leaves the channels alone."""
    if inputs[0].rank != IMAGE_RANK or any(axis % IMAGE_RANK == CHANNELS for axis in axes):
        return plain(inputs, outputs)
    return images(inputs, outputs)


def resampling(inputs: Types, outputs: Types) -> Layouts:
    """ND, or NC1HWC0 if the result is an image with the first input's channels."""
    if inputs and outputs and inputs[0].rank == IMAGE_RANK and _is_image_of(outputs[0].shape, inputs[0].shape):
        return images(inputs, outputs)
    return plain(inputs, outputs)


def pairwise(inputs: Types) -> Layouts:
    """Each output lies as the input in its position does."""
    return [Choice(group=position) for position in range(len(inputs))] * 2


def elementwise(inputs: Types, outputs: Types) -> Layouts:
    """An elementwise op's layouts: any that the full-size operands share, if the others still broadcast against it."""
    operands = (*inputs, *outputs)
    whole = outputs[0].shape if outputs else None
    if whole is None or all(type.shape != whole for type in inputs):
        return plain(inputs, outputs)
    partial = [type.shape for type in operands if type.shape != whole and type.size != 1]
    if not partial:
        return [Choice() if type.shape == whole else Layout.ND for type in operands]
    if len(whole) == IMAGE_RANK and all(_is_image_of(shape, whole) or _spreads(shape, whole) for shape in partial):
        return [ANY_IMAGE if _is_image_of(type.shape, whole) else Layout.ND for type in operands]
    return plain(inputs, outputs)


def _is_image_of(shape: Shape, whole: Shape) -> bool:
    """Whether `shape` is an image with the channels of `whole`, so that its blocks line up and broadcast as in ND."""
    return len(shape) == IMAGE_RANK and shape[CHANNELS] == whole[CHANNELS]


def _spreads(shape: Shape, whole: Shape) -> bool:
    """Whether its ND bytes serve against NC1HWC0: a value for each pixel, or one for each channel."""
    aligned = (1,) * (IMAGE_RANK - len(shape)) + shape
    return aligned[CHANNELS] == 1 or aligned == (1, whole[CHANNELS], 1, 1)


def _filter_layout(filters: Shape, image: Shape, result: Shape) -> Layout:
    """The layout of a convolution's filters. Depthwise ones, one for each channel, have their own."""
    is_depthwise = filters[1] == 1 and filters[0] == image[CHANNELS] == result[CHANNELS] > 1
    return Layout.C1HWNCoC0 if is_depthwise else Layout.FRACTAL_Z


def convolution(inputs: Types, outputs: Types) -> Layouts:
    """The image comes first, and the next input of rank 4 holds the filters. A residual lies as the result does."""
    found = [position for position, type in enumerate(inputs) if type.rank == IMAGE_RANK]
    if len(found) < 2 or found[0] or not outputs or outputs[0].rank != IMAGE_RANK:
        return plain(inputs, outputs)
    image, filters, result = inputs[0].shape, inputs[found[1]].shape, outputs[0].shape
    layouts = [Layout.NC1HWC0 if _is_image_of(type.shape, result) else Layout.ND for type in (*inputs, *outputs)]
    layouts[0], layouts[found[1]] = Layout.NC1HWC0, _filter_layout(filters, image, result)
    return layouts


def filter_gradient(inputs: Types, outputs: Types) -> Layouts:
    """A filter gradient's layouts: it takes two images, and its result lies as their convolution's filters do."""
    if outputs[0].rank != IMAGE_RANK:
        return plain(inputs, outputs)
    (image, result, *extras), filters = inputs, outputs[0].shape
    layout = _filter_layout(filters, image.shape, result.shape)
    others = (layout if type.shape == filters else Layout.ND for type in (*extras, *outputs))
    return Layout.NC1HWC0, Layout.NC1HWC0, *others


def matrix_product(inputs: Types, outputs: Types) -> Layouts:
    """A matrix product's layouts. In 16-bit floats, each factor and the product may be FRACTAL_NZ. A bias is ND."""
    layouts = list(plain(inputs, outputs))
    for position, type in (*enumerate(inputs[:2]), *enumerate(outputs[:1], len(inputs))):
        if is_float(type.dtype) and type.dtype.itemsize == 2:
            layouts[position] = Choice((Layout.FRACTAL_NZ,), position)
    return layouts
