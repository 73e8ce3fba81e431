"""Keeps images channels-first from one op to the next.

An op that wants its channels first still gives TensorFlow's channels-last result, by a Transpose, and notes the tensor
behind it. The next op reads that one if it can, so that most of the Transposes are never needed.
"""

from collections.abc import Callable, Sequence

from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.tensors import Tensor, add_step
from npulab.compiler.graph.op import DEVICE_DOMAIN

_LAST, _FIRST = ("NHWC", "NDHWC"), ("NCHW", "NCDHW")


def nchw_order(rank: int) -> list[int]:
    """Return the permutation that takes channels-last axes to channels-first ones."""
    return [0, rank - 1, *range(1, rank - 1)]


def nhwc_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_nchw(x: Tensor, rank: int) -> Tensor:
    if x.nchw and x.rank == rank:
        return x.nchw
    return (x if x.dims is None else x.unsqueeze(*range(rank - x.rank))).transpose(nchw_order(rank))


def from_nchw(x: Tensor) -> Tensor:
    result = x.transpose(nhwc_order(x.rank))
    result.nchw = None if result is x else x
    return result


def is_channels_last(node: NodeDef) -> bool:
    return node.choice("data_format", (*_LAST, *_FIRST), "NHWC") in _LAST


def on_image(node: NodeDef, x: Tensor, rank: int, make: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `make`, which takes and gives channels first, to an image in the node's `data_format`."""
    if x.dims is None:
        x.dims = (None,) * rank
    if not is_channels_last(node):
        return make(x)
    result = make(to_nchw(x, rank))
    result.dims = result.dims or (None,) * rank
    return from_nchw(result)


def pointwise(make: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Apply an op that broadcasts and treats all axes alike, with the channels first if an operand has them so."""
    if any(each.dims is None for each in operands):
        return make(*operands)
    rank = max(each.rank for each in operands)
    if not any(each.nchw and each.rank == rank for each in operands):
        return make(*operands)
    return from_nchw(make(*(to_nchw(each, rank) if each.rank else each for each in operands)))


def pass_through(op: str, x: Tensor, *others: Tensor, **attributes: str) -> Tensor:
    """Add an op of the device that gives `x` as it is. What is known of `x` is known of the result."""
    if x.nchw:
        return from_nchw(pass_through(op, x.nchw, *others, **attributes))
    result = Tensor(x.dtype, x.dims, is_constant=x.is_constant, value=x.value)
    result.flattened = x.flattened and pass_through(op, x.flattened, *others, **attributes)
    add_step(op, [x, *others], [result], DEVICE_DOMAIN, **attributes)
    return result


def along(x: Tensor, axes: Sequence[int], make: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
    """Apply an op that keeps the rank and works on `axes`, with the channels first if `x` has them so."""
    if not x.nchw:
        return make(x, [x.axis(axis) for axis in axes])
    result = make(x.nchw, [nhwc_order(x.rank)[x.axis(axis)] for axis in axes])
    result.dims = result.dims or (None,) * x.rank
    return from_nchw(result)
