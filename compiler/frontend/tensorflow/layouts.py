"""Keeps images channels-first from one op to the next.

An op that wants its channels first still gives TensorFlow's channels-last result, by a Transpose, and notes the tensor
behind it. The next op reads that one if it can, so that most of the Transposes are never needed.
"""

from collections.abc import Callable, Sequence

from npulab.compiler.frontend.tensorflow.emitting import add_step, transpose, unsqueeze
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.tensors import TranslatedTensor
from npulab.compiler.graph.op import DEVICE_DOMAIN

_LAST, _FIRST = ("NHWC", "NDHWC"), ("NCHW", "NCDHW")


def first_order(rank: int) -> list[int]:
    """For each axis of the channels-first form, its place in the channels-last one."""
    return [0, rank - 1, *range(1, rank - 1)]


def last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_first(x: TranslatedTensor, rank: int) -> TranslatedTensor:
    if x.first and x.rank == rank:
        return x.first
    return transpose(x if x.dims is None else unsqueeze(x, *range(rank - x.rank)), first_order(rank))


def from_first(x: TranslatedTensor) -> TranslatedTensor:
    result = transpose(x, last_order(x.rank))
    result.first = None if result is x else x
    return result


def is_channels_last(node: TensorFlowNode) -> bool:
    return node.choice("data_format", (*_LAST, *_FIRST), "NHWC") in _LAST


def on_image(
    node: TensorFlowNode, x: TranslatedTensor, rank: int, make: Callable[[TranslatedTensor], TranslatedTensor]
) -> TranslatedTensor:
    """`make` takes and gives channels first, whatever the node's `data_format`."""
    if x.dims is None:
        x.dims = (None,) * rank
    if not is_channels_last(node):
        return make(x)
    result = make(to_first(x, rank))
    result.dims = result.dims or (None,) * rank
    return from_first(result)


def pointwise(make: Callable[..., TranslatedTensor], *operands: TranslatedTensor) -> TranslatedTensor:
    """For an op that broadcasts, and treats all axes alike."""
    if any(each.dims is None for each in operands):
        return make(*operands)
    rank = max(each.rank for each in operands)
    if not any(each.first and each.rank == rank for each in operands):
        return make(*operands)
    return from_first(make(*(to_first(each, rank) if each.rank else each for each in operands)))


def handed_on(op: str, x: TranslatedTensor, *others: TranslatedTensor, **attributes: str) -> TranslatedTensor:
    """For an op of the device that gives `x` as it is. What is known of `x` is known of the result."""
    if x.first:
        return from_first(handed_on(op, x.first, *others, **attributes))
    result = TranslatedTensor(x.dtype, x.dims, is_constant=x.is_constant, value=x.value)
    result.flattened = x.flattened and handed_on(op, x.flattened, *others, **attributes)
    add_step(op, [x, *others], [result], DEVICE_DOMAIN, **attributes)
    return result


def along(
    x: TranslatedTensor, axes: Sequence[int], make: Callable[[TranslatedTensor, list[int]], TranslatedTensor]
) -> TranslatedTensor:
    """For an op that keeps the rank, and works on `axes` wherever they lie."""
    if not x.first:
        return make(x, [x.axis(axis) for axis in axes])
    result = make(x.first, [last_order(x.rank)[x.axis(axis)] for axis in axes])
    result.dims = result.dims or (None,) * x.rank
    return from_first(result)
