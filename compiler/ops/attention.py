"""Scaled dot-product attention on [batch, heads, sequence, depth], and rotary position embedding."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import plain
from npulab.compiler.graph.nodes import with_gaps
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.arithmetic import mul, scaled, sub
from npulab.compiler.ops.indexing import require_in_range
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.reduction import SoftmaxGrad
from npulab.compiler.ops.shapes import common_dtype, floating, require_broadcasts_to
from npulab.compiler.ops.storage import scalar
from npulab.compiler.ops.views import reshape
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import OpClass, Work

UNBOUNDED = -1


class Stage(IntEnum):
    """A step on the way from the products to the attention weights. The numbers are ONNX's."""

    SCALED = 0
    CAPPED = 1
    MASKED = 2
    NORMALIZED = 3


def _by_key_head(shape: Shape, key_heads: int) -> Shape:
    """Return the shape in which the queries of the heads that share a key head are one longer sequence."""
    batch, heads, sequence, depth = shape
    return batch, key_heads, heads // key_heads * sequence, depth


class Attention(Op):
    """Attention. A boolean mask marks the keys that count, and any other is added. A query with no keys gets zeros.

    `lengths` tells how many keys of each sample are not padding; the queries are then the last of those positions.
    """

    op_class = OpClass.ATTENTION

    scale: float | None = None
    is_causal: bool = False
    softcap: float = 0.0
    left_window_size: int = UNBOUNDED
    right_window_size: int = UNBOUNDED
    past_length: int = 0
    """How many of the keys come before the first query."""

    def infer(
        self,
        q: TensorType,
        k: TensorType,
        v: TensorType,
        mask: TensorType | None = None,
        lengths: TensorType | None = None,
    ) -> TensorType:
        if {q.rank, k.rank, v.rank} != {4} or not k.shape[1] or not q.shape[3]:
            raise ShapeError(f"needs [batch, heads, sequence, depth], got {q}, {k} and {v}")
        if q.shape[::3] != k.shape[::3] or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
            raise ShapeError(f"the queries {q}, keys {k} and values {v} do not fit each other")
        if min(self.left_window_size, self.right_window_size) < UNBOUNDED:
            raise ShapeError(f"a window's size must not be below {UNBOUNDED}")
        if mask:
            require_broadcasts_to(mask, (*q.shape[:3], k.shape[2]), "the mask")
        if lengths and lengths.shape != q.shape[:1]:
            raise ShapeError(f"needs a length for each sample of {q}, got {lengths}")
        return TensorType(common_dtype(floating(q), k), (*q.shape[:3], v.shape[3]))

    def compute(self, q: Array, k: Array, v: Array, mask: Array | None = None, lengths: Array | None = None) -> Any:
        weights = self.scores(Stage.NORMALIZED, q, k, mask, lengths)
        return (weights.reshape(_by_key_head(weights.shape, v.shape[1])) @ v).reshape(*q.shape[:3], v.shape[3])

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        """Return the gradients. The weights are computed again, so that the forward pass need not keep them."""
        q, k, v, *limits = node.inputs
        arguments = with_gaps(node.inputs, node.absent)

        def grouped(value: Value) -> Value:
            return reshape(value, _by_key_head(value.shape, k.shape[1]))

        weights = AttentionScores(self, Stage.NORMALIZED)(*arguments)
        by_weight = reshape(MatMul(transB=True)(grouped(grad), v), weights.shape)
        by_mask = by_score = SoftmaxGrad(-1)(by_weight, weights)
        if self.softcap > 0:
            squashed = scaled(AttentionScores(self, Stage.CAPPED)(*arguments), 1 / self.softcap)
            by_score = mul(by_score, sub(scalar(1, squashed), mul(squashed, squashed)))
        by_product = grouped(scaled(by_score, self._scale(q.shape)))
        return (
            reshape(MatMul()(by_product, k), q.shape),
            MatMul(transA=True)(by_product, grouped(q)),
            MatMul(transA=True)(grouped(weights), grouped(grad)),
            *(by_mask if limit.dtype == q.dtype else None for limit in limits),
        )

    def scores(self, stage: Stage, q: Array, k: Array, mask: Array | None, lengths: Array | None) -> Any:
        queries = q.reshape(_by_key_head(q.shape, k.shape[1])) * self._scale(q.shape)
        scores = (queries @ k.mT).reshape(*q.shape[:3], k.shape[2])
        if stage >= Stage.CAPPED and self.softcap > 0:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if stage >= Stage.MASKED:
            allowed = self._visible_keys(q.shape[2], k.shape[2], lengths)
            if mask is not None and mask.dtype == bool:
                allowed = allowed & mask
            elif mask is not None:
                scores += mask
            np.copyto(scores, -np.inf, where=~allowed)
        return _softmax_or_zeros(scores) if stage is Stage.NORMALIZED else scores

    def _visible_keys(self, queries: int, keys: int, lengths: Array | None) -> Any:
        """Return which keys each query may see, by their positions alone."""
        query, key = np.indices((queries, keys), sparse=True)
        visible: Any
        if lengths is None:
            visible, ahead = np.True_, key - query - self.past_length
        else:
            ends = lengths.reshape(-1, 1, 1, 1)
            visible, ahead = key < ends, key - query - (ends - queries)
        if (reach := 0 if self.is_causal else self.right_window_size) != UNBOUNDED:
            visible = visible & (ahead <= reach)
        if self.left_window_size != UNBOUNDED:
            visible = visible & (ahead >= -self.left_window_size)
        return visible

    def _scale(self, q: Shape) -> float:
        return 1 / math.sqrt(q[3]) if self.scale is None else self.scale


def _softmax_or_zeros(scores: Array) -> Array:
    """Take the softmax in place, since the scores are a transformer's largest array. A masked row gives zeros."""
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    blind = np.isneginf(largest)
    scores -= np.where(blind, 0, largest)
    np.exp(scores, out=scores)
    scores /= np.where(blind, 1, scores.sum(-1, keepdims=True))
    return scores


class AttentionScores(Op):
    """The scores that an Attention with the same inputs holds at `stage`, between its two products."""

    domain = None
    op_class = OpClass.MATMUL

    forward: Attention
    stage: int

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *limits: TensorType | None) -> TensorType:
        return q.with_shape((*q.shape[:3], k.shape[2]))

    def compute(self, q: Array, k: Array, v: Array, mask: Array | None = None, lengths: Array | None = None) -> Any:
        return self.forward.scores(Stage(self.stage), q, k, mask, lengths)

    def work(self, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...]) -> Work:
        q, k, _, *limits = inputs
        queries, scores = (each.with_shape(_by_key_head(each.shape, k.shape[1])) for each in (q, *outputs))
        return super().work((queries, k.with_shape((*k.shape[:2], k.shape[3], k.shape[2])), *limits), (scores,))


class RotaryEmbedding(Op):
    """Turns pairs of each head's features. The tables have a row for each token, or for each of the `positions`."""

    layouts = staticmethod(plain)

    interleaved: bool = False
    num_heads: int = 0
    rotary_embedding_dim: int = 0

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType, positions: TensorType | None = None) -> TensorType:
        if x.rank != 4 and (x.rank != 3 or self.num_heads < 1 or x.shape[2] % self.num_heads):
            raise ShapeError(f"needs [batch, heads, sequence, depth], or num_heads that divide the last axis, got {x}")
        depth = x.shape[3] if x.rank == 4 else x.shape[2] // self.num_heads
        turned = self.rotary_embedding_dim or depth
        if turned % 2 or not 0 < turned <= depth:
            raise ShapeError(f"cannot turn {turned} of a head's {depth} features in pairs")
        if cos.shape != sin.shape or cos.rank != (2 if positions else 3) or cos.shape[-1] != turned // 2:
            raise ShapeError(f"the tables {cos} and {sin} need rows of {turned // 2} angles")
        require_broadcasts_to(positions or cos.with_shape(cos.shape[:2]), (x.shape[0], x.shape[-2]), "the positions")
        return x.with_dtype(common_dtype(floating(x), cos, sin))

    def compute(self, x: Array, cos: Array, sin: Array, positions: Array | None = None) -> Array:
        if positions is not None:
            require_in_range(positions, len(cos))
            cos, sin = cos[positions], sin[positions]
        cos, sin, pairs = cos[..., None, :], sin[..., None, :], cos.shape[-1]
        result = x.copy()
        heads = result.swapaxes(1, 2) if x.ndim == 4 else result.reshape(*x.shape[:2], self.num_heads, -1)
        turned = heads[..., : 2 * pairs]
        real, imaginary = (turned[..., ::2], turned[..., 1::2]) if self.interleaved else np.split(turned, 2, -1)
        real[...], imaginary[...] = real * cos - imaginary * sin, real * sin + imaginary * cos
        return result

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        """Turn the gradient back. The tables count as fixed."""
        _, cos, sin, *positions = node.inputs
        return self(grad, cos, Neg()(sin), *positions), *[None] * (2 + len(positions))

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[1].shape[0] if position == 3 else None
