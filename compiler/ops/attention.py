"""Flash attention and its gradient. The scores never reach memory, so both need memory linear in the sequence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Types
from npulab.compiler.graph.nodes import with_gaps
from npulab.compiler.graph.sharding import LocalPart, ShardingRule
from npulab.compiler.ops.arithmetic import add
from npulab.compiler.ops.logic import cast_if_needed
from npulab.compiler.ops.reduction import Softmax, softmax_or_zeros
from npulab.compiler.ops.shapes import common_dtype, floating, require_broadcasts_to
from npulab.simulator.program.tensors import Array, Shape, TensorType, is_float
from npulab.simulator.program.work import OpClass, Work

UNBOUNDED = -1
HIDING = -9984
"""Models hide a score by adding -10,000 or less. This is -10,000 in bfloat16."""
BLOCK_SCORES = 1 << 22
"""The host, too, holds only so many scores at a time."""


class Stage(IntEnum):
    """A step on the way from the products to the attention weights. The numbers are ONNX's."""

    SCALED = 0
    CAPPED = 1
    MASKED = 2
    NORMALIZED = 3


class Operands(NamedTuple):
    """An attention's inputs, with `q`, `k` and `v` as [batch, heads, sequence, depth]."""

    q: Array
    k: Array
    v: Array
    mask: Array | None = None
    lengths: Array | None = None
    seed: Array | None = None
    places: tuple[Array, Array] | None = None
    """Where the queries and the keys lie in the sequence, if they are only a part of it."""
    statistics: Array | None = None
    """Each query's largest score and sum of powers, if its softmax runs over more keys than these."""

    def mask_of(self, rows: slice) -> Array:
        assert self.mask is not None
        return np.broadcast_to(self.mask, (*self.q.shape[:3], self.k.shape[2]))[:, :, rows]

    def blocks(self) -> Iterator[slice]:
        """Yield runs of queries."""
        batch, heads, queries, _ = self.q.shape
        rows = max(1, BLOCK_SCORES // max(1, batch * heads * self.k.shape[2]))
        return (slice(first, first + rows) for first in range(0, queries, rows))

    def grouped(self, x: Array) -> Array:
        return x.reshape(_by_key_head(x.shape, self.k.shape[1]))

    def times(self, x: Array, shared: Array) -> Array:
        """Multiply each head of `x` by the matrix of its key head, without repeating that."""
        product: Array = self.grouped(x) @ shared
        return product.reshape(*x.shape[:3], shared.shape[3])


def _by_key_head(shape: Shape, key_heads: int) -> Shape:
    """Return the shape in which the queries of the heads that share a key head are one longer sequence."""
    batch, heads, sequence, depth = shape
    return batch, key_heads, heads // key_heads * sequence, depth


def with_own_seed(op: Op, part: LocalPart) -> Node:
    """Return the node for a rank's heads, which must not drop the same weights as another rank's."""
    return op.node(*part.arguments[:-1], add(part.inputs[-1], part.position()))


class Attention(Op):
    """Attention. A boolean mask marks the keys that count, and any other is added. A query with no keys gets zeros.

    `lengths` tells how many keys of each sample are not padding; the queries are then the last of those positions.
    The kernel reads no key beyond them, so a cache costs its length and not its capacity.
    """

    op_class = OpClass.ATTENTION

    scale: float | None = None
    is_causal: bool = False
    softcap: float = 0.0
    left_window_size: int = UNBOUNDED
    right_window_size: int = UNBOUNDED
    past_length: int = 0
    """How many of the keys come before the first query."""
    layout: Literal["BNSD", "BSND"] = "BNSD"
    """The order of batch, heads (N), sequence and depth in the queries, keys, values and result."""
    dropout: float = 0.0
    """The share of the weights to drop. The input `seed` decides which, so that the gradient can drop the same."""
    hidden_score: float | None = None
    """The score of a hidden key, in a model that spells attention out. A query with no keys then gets what it got."""
    adds_hidden_score: bool = False
    """Whether that is added to the key's own score, and does not replace it."""

    def hiding(self, score: float | None, *, adds: bool = False) -> "Attention":
        return replace(self, hidden_score=score, adds_hidden_score=adds)

    def infer(
        self,
        q: TensorType,
        k: TensorType,
        v: TensorType,
        mask: TensorType | None = None,
        lengths: TensorType | None = None,
        seed: TensorType | None = None,
    ) -> TensorType:
        if {q.rank, k.rank, v.rank} != {4}:
            raise ShapeError(f"needs [batch, heads, sequence, depth], got {q}, {k} and {v}")
        queries, keys, values = (self.by_head(each).shape for each in (q, k, v))
        if not keys[1] or not queries[3]:
            raise ShapeError(f"needs [batch, heads, sequence, depth], got {q}, {k} and {v}")
        if queries[::3] != keys[::3] or keys[:3] != values[:3] or queries[1] % keys[1]:
            raise ShapeError(f"the queries {q}, keys {k} and values {v} do not fit each other")
        if min(self.left_window_size, self.right_window_size) < UNBOUNDED:
            raise ShapeError(f"a window's size must not be below {UNBOUNDED}")
        if mask:
            require_broadcasts_to(mask, (*queries[:3], keys[2]), "the mask")
        if lengths and lengths.shape != q.shape[:1]:
            raise ShapeError(f"needs a length for each sample of {q}, got {lengths}")
        if not 0 <= self.dropout < 1 or bool(self.dropout) != bool(seed):
            raise ShapeError(f"a dropout lies in [0, 1), and one above 0 comes with a seed; got {self.dropout}")
        return TensorType(common_dtype(floating(q), k), (*q.shape[:3], v.shape[3]))

    def compute(self, *inputs: Array | None) -> Array:
        given = self.operands(inputs)
        context = np.empty((*given.q.shape[:3], given.v.shape[3]), given.v.dtype)
        for rows in given.blocks():
            weights = self.scores(Stage.NORMALIZED, given, rows)
            context[:, :, rows] = given.times(self.dropped(weights, given, rows), given.v)
        return self.swapped(context)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        arguments = with_gaps(node.inputs, node.absent)
        mask = arguments[3] if len(arguments) > 3 else None
        found = list(AttentionGrad(self).node(grad, node.output, *arguments).outputs)
        if mask and is_float(mask.dtype):
            found.append(cast_if_needed(AttentionMaskGrad(self)(grad, node.output, *arguments), mask.dtype))
        return [*found, *[None] * (len(node.inputs) - len(found))]

    def work(self, inputs: Types, outputs: Types) -> Work:
        """The work on operands by head. A causal kernel reads no key beyond its last query."""
        (q, k, v), limits = map(self.by_head, inputs[:3]), inputs[3:]
        lengths = next((at for at, each in enumerate(limits, 3) if each.dtype.kind == "i" and each.rank == 1), None)
        if self.is_causal and lengths is None and k.shape[2] > (seen := self.past_length + q.shape[2]):
            k, v = (each.with_shape((*each.shape[:2], seen, each.shape[3])) for each in (k, v))
        return replace(
            super().work((q, k, v, *limits), tuple(map(self.by_head, outputs))),
            causal=self.is_causal or self.right_window_size == 0,
            reach=None if self.left_window_size == UNBOUNDED else self.left_window_size + 1,
            sized_by=lengths,
        )

    def by_head(self, type: TensorType) -> TensorType:
        batch, outer, inner, depth = type.shape
        return type if self.layout == "BNSD" else type.with_shape((batch, inner, outer, depth))

    def swapped(self, x: Array) -> Array:
        """Move the axes of `x` from `layout` to BNSD, or back."""
        return x if self.layout == "BNSD" else x.swapaxes(1, 2)

    def operands(self, inputs: Sequence[Any]) -> Operands:
        q, k, v = map(self.swapped, inputs[:3])
        return Operands(q, k, v, *inputs[3:])

    def scale_for(self, q: Array) -> float:
        return 1 / math.sqrt(q.shape[3]) if self.scale is None else self.scale

    def scores(self, stage: Stage, given: Operands, rows: slice) -> Array:
        """The scores of some queries, as far as `stage`."""
        scores = given.times(given.q[:, :, rows] * self.scale_for(given.q), given.k.mT)
        if stage >= Stage.CAPPED and self.softcap > 0:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if stage >= Stage.MASKED:
            score, hidden = -np.inf if self.hidden_score is None else self.hidden_score, self.hidden_keys(given, rows)
            np.copyto(scores, scores + score if self.adds_hidden_score else score, where=hidden)
            if given.mask is not None and given.mask.dtype != bool:
                scores += given.mask_of(rows)
        if stage < Stage.NORMALIZED:
            return scores
        if given.statistics is not None:
            peak, total = np.split(given.statistics[:, :, rows], 2, -1)
            return np.asarray(np.exp(scores - peak) / np.maximum(total, 1))
        return softmax_or_zeros(scores) if self.hidden_score is None else np.asarray(Softmax().compute(scores))

    def dropped(self, weights: Array, given: Operands, rows: slice) -> Any:
        if given.seed is None:
            return weights
        draws = np.random.default_rng([int(given.seed.item()), rows.start]).random(weights.shape, np.float32)
        return weights * (draws >= self.dropout) / (1 - self.dropout)

    def hidden_keys(self, given: Operands, rows: slice) -> Any:
        visible = self._visible_keys(given, rows)
        return ~(visible & given.mask_of(rows) if given.mask is not None and given.mask.dtype == bool else visible)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule([*[self.labels] * 3, "bh..", "b"], [self.labels])

    def local(self, part: LocalPart) -> Op | Node:
        return with_own_seed(self, part) if self.dropout else self

    @property
    def labels(self) -> str:
        """Those of the queries, keys, values and result."""
        return "bh.." if self.layout == "BNSD" else "b.h."

    @property
    def head_axis(self) -> int:
        return self.layout.index("N")

    @property
    def sequence_axis(self) -> int:
        return self.layout.index("S")

    @property
    def window(self) -> tuple[int, int]:
        """How far behind and ahead of itself a query sees."""
        return self.left_window_size, 0 if self.is_causal else self.right_window_size

    def _visible_keys(self, given: Operands, rows: slice) -> Any:
        """Return which keys each query may see, by their positions alone."""
        queries = given.q.shape[2]
        query, key = given.places or (np.arange(queries), np.arange(given.k.shape[2]))
        query = query[rows, None]
        visible: Any
        if given.lengths is None:
            visible, ahead = np.True_, key - query - self.past_length
        else:
            ends = given.lengths.reshape(-1, 1, 1, 1)
            visible, ahead = key < ends, key - query - (ends - queries)
        if (reach := self.window[1]) != UNBOUNDED:
            visible = visible & (ahead <= reach)
        if self.left_window_size != UNBOUNDED:
            visible = visible & (ahead >= -self.left_window_size)
        return visible


class AttentionGrad(Op):
    """The gradients of the queries, keys and values, from the result's gradient, the result and the forward inputs.

    It works out the weights again, so that the forward pass need not keep them.
    """

    domain = None
    op_class = OpClass.ATTENTION

    forward: Attention

    def infer(self, grad: TensorType, result: TensorType, *inputs: TensorType) -> Any:
        return inputs[:3]

    def compute(self, grad: Array, result: Array, *inputs: Array | None) -> Any:
        return self.gradients(grad, result, self.forward.operands(inputs))

    def gradients(self, grad: Array, result: Array, given: Operands) -> tuple[Array, ...]:
        forward = self.forward
        grad, result = forward.swapped(grad), forward.swapped(result)
        by_q, by_k, by_v = np.empty_like(given.q), np.zeros_like(given.k), np.zeros_like(given.v)
        for rows in given.blocks():
            weights, by_score = self._by_score(grad, result, given, rows)
            if forward.softcap > 0:
                by_score *= 1 - (forward.scores(Stage.CAPPED, given, rows) / forward.softcap) ** 2
            if forward.hidden_score is not None and not forward.adds_hidden_score:
                np.copyto(by_score, 0, where=forward.hidden_keys(given, rows))
            by_score *= forward.scale_for(given.q)
            by_q[:, :, rows] = given.times(by_score, given.k)
            by_k += given.grouped(by_score).mT @ given.grouped(given.q[:, :, rows])
            by_v += given.grouped(forward.dropped(weights, given, rows)).mT @ given.grouped(grad[:, :, rows])
        return tuple(map(forward.swapped, (by_q, by_k, by_v)))

    def work(self, inputs: Types, outputs: Types) -> Work:
        forward = self.forward.work(inputs[2:], outputs)
        read = (*forward.inputs, *map(self.forward.by_head, inputs[:2]))
        return replace(forward, op_type=self.type_name, inputs=read, sized_by=None)

    def sharding(self, node: Node) -> ShardingRule:
        """A dropout draws as it did only if the work is cut as it was, which the result shows."""
        own = self.forward.labels
        return ShardingRule([*[own] * 5, "bh..", "b"], [own] * 3, pinned=[1] * bool(self.forward.dropout))

    def local(self, part: LocalPart) -> Op | Node:
        return with_own_seed(self, part) if self.forward.dropout else self

    def _by_score(self, grad: Array, result: Array, given: Operands, rows: slice) -> tuple[Array, Array]:
        """The weights of some queries, and the gradient of the scores that entered their softmax."""
        weights = self.forward.scores(Stage.NORMALIZED, given, rows)
        by_weight = self.forward.dropped(given.times(grad[:, :, rows], given.v.mT), given, rows)
        return weights, weights * (by_weight - np.sum(grad[:, :, rows] * result[:, :, rows], -1, keepdims=True))


class AttentionMaskGrad(AttentionGrad):
    """The gradient of a mask that is added to the scores. It is as large as they are, so only a learnt bias gets it."""

    def infer(self, grad: TensorType, result: TensorType, *inputs: TensorType) -> Any:
        q, k = map(self.forward.by_head, inputs[:2])
        return q.with_shape((*q.shape[:3], k.shape[2]))

    def compute(self, grad: Array, result: Array, *inputs: Array | None) -> Any:
        given, swapped = self.forward.operands(inputs), self.forward.swapped
        blocks = [self._by_score(swapped(grad), swapped(result), given, rows)[1] for rows in given.blocks()]
        return np.concatenate(blocks, 2)

    def work(self, inputs: Types, outputs: Types) -> Work:
        scores = AttentionScores(self.forward, Stage.NORMALIZED).work(inputs[2:], outputs)
        return replace(scores, op_type=self.type_name)

    def sharding(self, node: Node) -> ShardingRule:
        return replace(super().sharding(node), outputs=["bh.."])


class AttentionScores(Op):
    """The scores that an Attention with the same inputs holds at `stage`, between its two products."""

    domain = None
    op_class = OpClass.MATMUL

    forward: Attention
    stage: int

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *limits: TensorType | None) -> TensorType:
        q, k = self.forward.by_head(q), self.forward.by_head(k)
        return q.with_shape((*q.shape[:3], k.shape[2]))

    def compute(self, *inputs: Array | None) -> Array:
        return self.forward.scores(Stage(self.stage), self.forward.operands(inputs), slice(None))

    def work(self, inputs: Types, outputs: Types) -> Work:
        q, k = map(self.forward.by_head, inputs[:2])
        queries, scores = (each.with_shape(_by_key_head(each.shape, k.shape[1])) for each in (q, *outputs))
        return super().work((queries, k.with_shape((*k.shape[:2], k.shape[3], k.shape[2])), *inputs[3:]), (scores,))
