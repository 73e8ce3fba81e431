"""Matrix products."""

import math
import re
from collections.abc import Sequence
from typing import TypeVar

from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, emit
from npulab.compiler.graph import ShapeError
from npulab.compiler.ops.einsum import TERM

T = TypeVar("T")


def _swapped(x: Tensor) -> Tensor:
    return x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@translates("MatMul")
def matmul(node: NodeDef, a: Tensor, b: Tensor) -> Tensor:
    a.dims, b.dims = a.dims or (None, None), b.dims or (None, None)
    a, b = (_swapped(x) if node.flag(f"transpose_{name}") else x for name, x in (("a", a), ("b", b)))
    if (image := a.flattened) and b.is_constant and b.is_static and None not in image.shape[1:]:
        channels, *spatial = map(image.known_size, range(1, image.rank))
        if (length := channels * math.prod(spatial)) == b.known_size(0):
            # Reordering the weights' rows saves transposing the image before it is flattened.
            b = b.reshape([math.prod(spatial), channels, b.known_size(1)]).transpose([1, 0, 2]).reshape([length, -1])
            a = image.reshape([-1, length])
    return emit("MatMul", a, b)


@translates("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(node: NodeDef, a: Tensor, b: Tensor) -> Tensor:
    dtype = node.dtype("Tout", a.dtype)
    a, b = ((_swapped(x) if node.flag(f"adj_{name}") else x).cast(dtype) for name, x in (("x", a), ("y", b)))
    return emit("MatMul", a, b)


@translates("Einsum")
def einsum(node: NodeDef, first: Tensor, *others: Tensor) -> Tensor:
    equation = node.text("equation").replace(" ", "")
    if not re.fullmatch(rf"{TERM}(,{TERM})?->{TERM}", equation):
        raise ShapeError(f"cannot read the equation {equation!r}")
    result = emit("Einsum", first, *others, equation=equation)
    if result.dims is not None and not result.is_static:
        *terms, wanted = re.split(",|->", equation)
        sizes = {
            letter: size
            for term, x in zip(terms, (first, *others), strict=True)
            for letter, size in _lettered(term, x.shape)
            if size is not None
        }
        known = {axis: sizes.get(letter) for letter, axis in _lettered(wanted, range(result.rank))}
        result.dims = tuple(known.get(axis, size) for axis, size in enumerate(result.dims))
    return result


def _lettered(term: str, along_axes: Sequence[T]) -> list[tuple[str, T]]:
    head, _, tail = term.partition("...")
    return [*zip(head, along_axes, strict=False), *zip(tail[::-1], along_axes[::-1], strict=False)]
