"""The kernels of ring attention. At each hop a rank's queries meet the keys and values of one rank further back.

The sequence is cut zigzag, and each kernel works out its tokens' places in it from the rank's position. A result comes
with each query's *statistics*: the largest score and the sum of the powers below it. They are its log-sum-exp in two
parts, because one float would lose the sum beside a score such as -3e38, with which models hide padding.
"""

from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from npulab.compiler.graph import Node, Op
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.graph.sharding import LocalPart, ShardingRule
from npulab.compiler.ops.attention import UNBOUNDED, Attention, AttentionGrad, Operands, Stage, with_own_seed
from npulab.compiler.ops.shapes import common_dtype, replaced, widened
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass, Work
from npulab.simulator.units import ceil_div

SEEDS_APART = 1 << 32
"""The step between the dropout seeds of a ring's kernels. It leaves room for the positions that `tp` adds."""


class RingKernel(Op, abstract=True):
    domain = None
    statistics_at: ClassVar[tuple[int, ...]] = ()
    """The inputs that no precision mode may narrow."""

    forward: Attention


class Hop(RingKernel, abstract=True):
    """A kernel on the keys of the rank that is `hop` places back among the ring's `ranks`."""

    op_class = OpClass.ATTENTION

    ranks: int
    hop: int

    def is_idle(self, q: TensorType, k: TensorType) -> bool:
        """Whether a window hides all of this hop's keys on every rank. Hidden keys that have a score still count."""
        return self.forward.hidden_score is None and not self._mean_keys(q, k)

    def local(self, part: LocalPart) -> Op | Node:
        return with_own_seed(self, part) if self.forward.dropout else self

    def _operands(
        self, q: Array, k: Array, v: Array, position: Array, mask: Array | None = None, seed: Array | None = None
    ) -> Operands:
        """A mask has the rank's own rows, if it has any, and a column for every key of the sequence."""
        given, own = self.forward.operands((q, k, v)), position.item()
        queries = zigzag_places(own, self.ranks, given.q.shape[2])
        keys = zigzag_places((own - self.hop) % self.ranks, self.ranks, given.k.shape[2])
        return given._replace(
            mask=mask[..., keys] if mask is not None and mask.ndim and mask.shape[-1] > 1 else mask,
            seed=None if seed is None else seed + (own * self.ranks + self.hop) * SEEDS_APART,
            places=(queries, keys),
        )

    def _as_plain(self, q: TensorType, k: TensorType, v: TensorType, mask: Types) -> tuple[Attention, Types]:
        """An attention that has this hop's work on the busiest rank, for which the others wait, and its operands."""
        forward, keys = self.forward, self.forward.by_head(k).shape[2]
        if self.hop:
            forward, keys = Attention(layout=forward.layout), max(self._mean_keys(q, k), 1)
        k, v = (each.with_shape(replaced(each.shape, forward.sequence_axis, keys)) for each in (k, v))
        mask = [each.with_shape((*each.shape[:-1], min(each.shape[-1], keys))) for each in mask if each.rank]
        return forward, (q, k, v, *mask)

    def _mean_keys(self, q: TensorType, k: TensorType) -> int:
        queries, keys = (self.forward.by_head(each).shape[2] for each in (q, k))
        return ceil_div(_most_scores(self.forward, self.ranks, self.hop, queries, keys), queries)


class RingAttention(Hop):
    """Attention to one hop's keys alone, and its statistics as [batch, heads, queries, 2]."""

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType | None) -> tuple[TensorType, ...]:
        result = TensorType(common_dtype(q, k), (*q.shape[:3], v.shape[3]))
        return result, widened(result).with_shape((*self.forward.by_head(q).shape[:3], 2))

    def compute(self, *inputs: Any) -> tuple[Array, Array]:
        forward, given = self.forward, self._operands(*inputs)
        context = np.empty((*given.q.shape[:3], given.v.shape[3]), given.v.dtype)
        statistics = np.empty((*given.q.shape[:3], 2), given.q.dtype)
        for rows in given.blocks():
            scores = forward.scores(Stage.MASKED, given, rows)
            peak = scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min)
            powers = np.exp(scores - peak)
            total = powers.sum(-1, keepdims=True)
            context[:, :, rows] = given.times(forward.dropped(powers / np.maximum(total, 1), given, rows), given.v)
            statistics[:, :, rows] = np.concatenate([peak, total], -1)
        return forward.swapped(context), statistics

    def work(self, inputs: Types, outputs: Types) -> Work:
        forward, operands = self._as_plain(inputs[0], inputs[1], inputs[2], inputs[4:])
        return forward.work(operands, outputs[:1])

    def sharding(self, node: Node) -> ShardingRule:
        own = self.forward.labels
        return ShardingRule([*[own] * 3, "", "bh.."], [own, "bh.."])


class MergeAttention(RingKernel):
    """From the results and statistics of attention to two sets of keys, those of attention to both."""

    vector_instructions = 3
    layouts = staticmethod(plain)
    statistics_at = (1, 3)

    def infer(self, result: TensorType, statistics: TensorType, *_: TensorType) -> tuple[TensorType, TensorType]:
        return result, statistics

    def compute(self, one: Array, of_one: Array, other: Array, of_other: Array) -> tuple[Any, Array]:
        peak = np.maximum(of_one[..., :1], of_other[..., :1])
        sums = [each[..., 1:] * np.exp(each[..., :1] - peak) for each in (of_one, of_other)]
        total = sums[0] + sums[1]
        shares = [self.forward.swapped(each / np.maximum(total, 1)) for each in sums]
        return one * shares[0] + other * shares[1], np.concatenate([peak, total], -1)

    def sharding(self, node: Node) -> ShardingRule:
        pair = [self.forward.labels, "bh.."]
        return ShardingRule(pair * 2, pair)


class RingAttentionGrad(Hop):
    """One hop's terms of the gradients of the queries, keys and values, from the merged result and statistics."""

    statistics_at = (2,)

    def infer(self, grad: TensorType, result: TensorType, statistics: TensorType, *inputs: TensorType) -> Any:
        return inputs[:3]

    def compute(self, grad: Array, result: Array, statistics: Array, *inputs: Any) -> Any:
        given = self._operands(*inputs)._replace(statistics=statistics)
        return AttentionGrad(self.forward).gradients(grad, result, given)

    def work(self, inputs: Types, outputs: Types) -> Work:
        forward, operands = self._as_plain(inputs[3], inputs[4], inputs[5], inputs[7:])
        return AttentionGrad(forward).work((*inputs[:2], *operands), operands[:3])

    def sharding(self, node: Node) -> ShardingRule:
        own, pinned = self.forward.labels, [1] * bool(self.forward.dropout)
        return ShardingRule([own, own, "bh..", *[own] * 3, "", "bh.."], [own] * 3, pinned=pinned)


def zigzag_places(position: int, ranks: int, tokens: int) -> Array:
    """Where a rank's `tokens` lie in the sequence: in chunks `position` and `2 * ranks - 1 - position`."""
    chunk = tokens // 2
    return np.add.outer([position * chunk, (2 * ranks - 1 - position) * chunk], np.arange(chunk)).ravel()


@lru_cache(1024)
def _most_scores(attention: Attention, ranks: int, hop: int, queries: int, keys: int) -> int:
    """How many pairs of a query and a key are in each other's reach at a hop, on the rank that has the most."""
    everything = ranks * (queries + keys) + attention.past_length
    behind, ahead = (everything if size == UNBOUNDED else size for size in attention.window)

    def scores(position: int) -> int:
        own = zigzag_places(position, ranks, queries) + attention.past_length
        met = zigzag_places((position - hop) % ranks, ranks, keys)
        return int((met.searchsorted(own + ahead, "right") - met.searchsorted(own - behind)).sum())

    return max(map(scores, range(ranks)))
