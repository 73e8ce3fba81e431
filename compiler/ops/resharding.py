"""The changes of placement that a rank makes by itself. An op's second input is the rank's position."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from npulab.compiler.graph import Node, Op, Weight
from npulab.compiler.graph.placements import Shard, local_shape
from npulab.compiler.graph.sharding import LocalPart, ShardingRule, labels
from npulab.compiler.graph.weights import Fill, Position
from npulab.compiler.ops.precision import part_of_weight
from npulab.compiler.ops.shapes import replaced
from npulab.compiler.ops.storage import Constant
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass


class Resharding(Op, abstract=True):
    """An op on a tensor whose `axis` is seen as [blocks, ranks, rest]."""

    domain = None
    op_class = OpClass.COPY
    widens = False

    ranks: int
    axis: int = 0
    blocks: int = 1

    def sharding(self, node: Node) -> ShardingRule:
        return replace(ShardingRule.alike(node, linear=[(0,)]), units={labels(self.axis + 1)[-1]: self.blocks})

    def local(self, part: LocalPart) -> Self:
        return replace(self, blocks=self.blocks // part.ranks) if part.dim == self.axis else self

    def _by_rank(self, whole: Array) -> Array:
        return whole.reshape(Shard(self.axis, self.blocks).flat(whole.shape).blocks, self.ranks, -1)


class OwnShard(Resharding):
    """The rank's shard of a whole tensor."""

    def infer(self, x: TensorType, position: TensorType) -> TensorType:
        return x.with_shape(local_shape(x.shape, Shard(self.axis), self.ranks))

    def compute(self, x: Array, position: Array) -> Array:
        return self._by_rank(x)[:, position.item()].reshape(local_shape(x.shape, Shard(self.axis), self.ranks))

    def fold(self, node: Node, types: Sequence[TensorType]) -> Sequence[Weight] | None:
        match node.inputs[0].weight:
            case Weight(source=Fill() as source):
                return [Weight(types[0], source)]
        return super().fold(node, types)

    def of_weight(self, whole: Weight, position: Position) -> Weight:
        return part_of_weight(whole, lambda x: self(x, Constant(position.weight)()))


class ShardAsPartial(Resharding):
    """A shard in its place among zeros, so that the ranks' results add up to the whole tensor."""

    def infer(self, x: TensorType, position: TensorType) -> TensorType:
        return x.with_shape(replaced(x.shape, self.axis, x.shape[self.axis] * self.ranks))

    def compute(self, x: Array, position: Array) -> Array:
        whole = np.zeros(replaced(x.shape, self.axis, x.shape[self.axis] * self.ranks), x.dtype)
        own = self._by_rank(whole)[:, position.item()]
        own[...] = x.reshape(own.shape)
        return whole


class Zigzag(Resharding):
    """Reorders a whole tensor's `2 * ranks` chunks, so that a rank's shard has one from each end."""

    undoes: bool = False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def compute(self, x: Array) -> Array:
        order = np.stack([np.arange(self.ranks), 2 * self.ranks - 1 - np.arange(self.ranks)], 1).ravel()
        chunks = replace(self, ranks=2 * self.ranks)._by_rank(x)
        return chunks[:, order.argsort() if self.undoes else order].reshape(x.shape)


class WholeAsPartial(Op):
    """A tensor on the first rank, and zeros on the others."""

    domain = None
    op_class = OpClass.COPY
    widens = False

    def infer(self, x: TensorType, position: TensorType) -> TensorType:
        return x

    def compute(self, x: Array, position: Array) -> Array:
        return np.zeros_like(x) if position else x

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node, linear=[(0,)])
