"""Attention as exporters spell it: a product, a scale, a cap and masks, a softmax over its rows, and a product."""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Graph, Value
from npulab.compiler.ops.activations import Tanh
from npulab.compiler.ops.arithmetic import Add
from npulab.compiler.ops.attention import Attention
from npulab.compiler.ops.fused import engine_of
from npulab.compiler.ops.logic import Cast, IsNaN, Not, Where
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.random import Dropout, RandomSeed
from npulab.compiler.ops.reduction import SafeSoftmax, Softmax
from npulab.compiler.ops.views import reshape
from npulab.compiler.passes.fusion.heads import absorb_head_moves, absorb_repeats, transposed
from npulab.compiler.passes.fusion.masks import absorb_causal_masks, with_causal_mask
from npulab.compiler.passes.fusion.matching import either_order, folded, is_view, number, scalings, viewed
from npulab.compiler.passes.rewrite import Uses, fuse
from npulab.simulator.program.tensors import Shape
from npulab.simulator.program.work import Engine

_MAX_STEPS = 8
"""How many ops may stand between two parts of the pattern."""


def fuse_attention(graph: Graph) -> tuple[Graph, int]:
    """Make `Attention` nodes, and let all such nodes take in the repeats, moves and causal masks around them."""
    graph, count = fuse(Uses(graph), _attention)
    if not any(node.op.op_class is Attention.op_class for node in graph.nodes):
        return graph, count
    graph, masks = absorb_causal_masks(graph)
    graph, repeats = fuse(Uses(graph), absorb_repeats)
    graph, moves = fuse(Uses(graph), absorb_head_moves)
    return graph, max(count, masks, repeats, moves)


class _Scores(NamedTuple):
    """`product * scale`, capped, then `fill` where a key is not `seen`, then plus `bias`."""

    product: Value
    scale: float = 1
    softcap: float = 0
    seen: Value | None = None
    fill: float = -math.inf
    bias: Value | None = None
    masked_as: Shape = ()
    """The shape against which the last mask broadcasts."""


def _attention(context: Value) -> Value | None:
    if not is_product(context) or context.op != MatMul():
        return None
    weights, v = context.inputs
    if viewed(weights) is viewed(v):
        return None
    weights, dropout = _before_dropout(weights)
    softmax, is_guarded = _before_guard(weights)
    if not is_row_softmax(softmax) or not (scores := _scores(softmax.inputs[0], v.dtype, _MAX_STEPS)):
        return None
    (q, q_scale), (k, k_scale) = map(_unscaled, scores.product.inputs)
    if not (shape := _by_head(scores, q, k, v, context)):
        return None
    batch, heads = shape[:2]
    op = Attention(scores.scale * q_scale * k_scale, softcap=scores.softcap, dropout=dropout)
    if not (masked := _masked(op, scores, shape, is_guarded=is_guarded)):
        return None
    op, mask = masked
    k = k if scores.product.op == MatMul(transB=True) else transposed(k, (*range(k.type.rank - 2), -1, -2))
    q, k, v = (reshape(viewed(x), (batch, heads, *x.shape[-2:])) for x in (q, k, v))
    limits = (mask, None, RandomSeed()()) if dropout else filter(None, [mask])
    return reshape(op(q, k, v, *limits), context.shape)


def is_product(value: Value) -> bool:
    if type(value.op) is not MatMul or engine_of(value.node) is not Engine.CUBE:
        return False
    return all(operand.type.rank > 1 and operand.type.size for operand in value.inputs)


def is_row_softmax(value: Value) -> bool:
    return isinstance(value.op, Softmax) and value.op.axis in (-1, value.type.rank - 1)


def _unchanged(value: Value, dtype: np.dtype[np.generic] | None = None) -> Value:
    """Go back through views that keep each matrix, and through casts between `dtype` and the kernel's float32."""
    dtypes = (value.dtype if dtype is None else dtype), np.float32
    for _ in range(_MAX_STEPS):
        is_cast = isinstance(value.op, Cast) and value.inputs[0].dtype in dtypes
        if not is_cast and not (is_view(value) and value.inputs[0].shape[-2:] == value.shape[-2:]):
            break
        (value,) = value.inputs
    return value


def _before_dropout(weights: Value) -> tuple[Value, float]:
    match _unchanged(weights):
        case Value(Dropout(ratio=ratio), [x]) as dropped if not dropped.index:
            return _unchanged(x, weights.dtype), ratio
        case other:
            return other, 0


def _before_guard(weights: Value) -> tuple[Value, bool]:
    """A guard gives zeros, in place of NaN, to a query that sees no key."""
    match weights:
        case Value(Where(), [Value(IsNaN(), [x]), zero, same]) if same is x and number(zero) == 0:
            return _unchanged(x), True
    return weights, isinstance(weights.op, SafeSoftmax)


def _scores(value: Value, dtype: np.dtype[np.generic], steps: int) -> _Scores | None:
    value = _unchanged(value, dtype)
    if is_product(value):
        return _Scores(value) if value.dtype == dtype else None

    def scores_in(x: Value) -> _Scores | None:
        found = _scores(x, dtype, steps - 1) if steps and x.shape == value.shape else None
        return None if not found or (found.bias and not isinstance(value.op, Where)) else found

    for x, factor in islice(scalings(value), 1, None):
        if 0 < factor < math.inf and (inner := scores_in(x)) and not inner.seen:
            return inner._replace(scale=inner.scale * factor, softcap=inner.softcap * factor)
    for x, bias in either_order(value, Add):
        if inner := scores_in(x):
            return inner._replace(bias=bias, masked_as=value.shape)
    match value:
        case Value(Tanh(), [x]) if (inner := scores_in(x)) and not (inner.softcap or inner.seen):
            return inner._replace(softcap=1)
        case Value(Where(), [condition, a, b]):
            for x, fill in ((a, number(b)), (b, number(a))):
                if fill is None or not (inner := scores_in(x)) or inner.seen or (inner.bias and fill != -math.inf):
                    continue
                seen = condition if x is a else folded(Not()(condition))
                return inner._replace(seen=seen, fill=fill, masked_as=inner.masked_as or value.shape)
    return None


def _unscaled(operand: Value) -> tuple[Value, float]:
    """Exporters scale the queries, or both them and the keys, ahead of the product."""
    inner = viewed(operand)
    for x, factor in islice(scalings(inner), 1, None):
        if math.isfinite(factor):
            return reshape(x, operand.shape), factor
    return operand, 1


def _by_head(scores: _Scores, q: Value, k: Value, v: Value, context: Value) -> Shape | None:
    """The scores' batch, heads, queries and keys. Exporters may fold the first two into one."""
    product = scores.product
    is_paired = q.shape[:-2] == k.shape[:-2] and context.inputs[0].shape[:-2] == v.shape[:-2]
    if not is_paired or product.op not in (MatMul(), MatMul(transB=True)):
        return None
    masks = filter(None, (scores.seen, scores.bias))
    if any(math.prod(mask.shape[:-2]) > 1 for mask in masks):
        leading = scores.masked_as[:-2]
    else:
        unfolded = viewed(q)
        leading = (unfolded if unfolded.type.rank == 4 and unfolded.shape[-2:] == q.shape[-2:] else q).shape[:-2]
    return (*[1] * (2 - len(leading)), *leading, *product.shape[-2:]) if len(leading) <= 2 else None


def _masked(op: Attention, scores: _Scores, shape: Shape, *, is_guarded: bool) -> tuple[Attention, Value | None] | None:
    """The op and its one mask. Of two masks, the one that selects must be causal, and so needs no operand."""
    seen, bias = scores.seen, scores.bias
    if not (mask := bias or seen):
        return op, None
    if mask.type.rank > len(shape) or (seen and bias and is_guarded and scores.fill != -math.inf):
        return None
    op = op.hiding(None if is_guarded and scores.fill == -math.inf else scores.fill)
    if not (seen and bias):
        return op, mask
    causal, rest = with_causal_mask(op, seen, *shape[2:]) or (op, seen)
    return None if rest else (causal, bias)
