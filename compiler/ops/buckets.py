"""Kernels that move tensors in and out of ZeRO's buckets.

A tensor is flattened, padded with zeros, and cut into a shard for each rank. A bucket holds rank 0's shard of each of
its tensors, then rank 1's, and so on. So one collective scatters or gathers them all, and a shard is the same whichever
bucket its tensor is in.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar

import numpy as np

from npulab.compiler.graph import Op
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.ops.training import Assignment
from npulab.simulator.program.tensors import Array, DType, Shape, TensorType
from npulab.simulator.program.work import OpClass, Work
from npulab.simulator.units import ceil_div


def shard_type(whole: TensorType, ranks: int) -> TensorType:
    return whole.with_shape((ceil_div(whole.size, ranks),))


def shards_of(whole: Array, ranks: int) -> Array:
    """A row for each rank."""
    return np.pad(whole.ravel(), (0, -whole.size % ranks)).reshape(ranks, -1)


def join_shards(shards: Array, shape: Shape) -> Array:
    """The inverse of `shards_of`."""
    return shards.ravel()[: math.prod(shape)].reshape(shape)


def _unpacked(bucket: Array, shapes: Sequence[Shape], ranks: int) -> tuple[Array, ...]:
    *ends, _ = accumulate(ceil_div(math.prod(shape), ranks) for shape in shapes)
    return tuple(map(join_shards, np.split(bucket.reshape(ranks, -1), ends, axis=1), shapes))


class BucketCopy(Op, abstract=True):
    domain: ClassVar[str | None] = None
    op_class = OpClass.COPY
    widens = False
    layouts = staticmethod(plain)

    def narrowing(self) -> Narrowing:
        return Narrowing.NEVER

    def work(self, inputs: Types, outputs: Types) -> Work:
        """Shards are contiguous, so it costs one flat copy of what it writes."""
        flat = (sum(type.size for type in outputs),)
        return super().work([inputs[0].with_shape(flat)], [outputs[0].with_shape(flat)])


class TakeShards(BucketCopy):
    """A rank's shard of each of some tensors. The last input is its position among the `ranks`."""

    ranks: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(shard_type(each, self.ranks) for each in operands[:-1])

    def compute(self, *operands: Array) -> tuple[Array, ...]:
        *tensors, position = operands
        return tuple(shards_of(each, self.ranks)[position.item()] for each in tensors)


class PackShards(BucketCopy):
    """The bucket of some tensors, in the dtype `to`."""

    ranks: int
    to: DType

    def infer(self, *tensors: TensorType) -> TensorType:
        return TensorType(self.to, (self.ranks * sum(shard_type(each, self.ranks).size for each in tensors),))

    def compute(self, *tensors: Array) -> Array:
        return np.concatenate([shards_of(each.astype(self.to), self.ranks) for each in tensors], axis=1).ravel()


class UnpackShards(BucketCopy):
    """The tensors in a bucket."""

    ranks: int
    shapes: tuple[Shape, ...]

    def infer(self, bucket: TensorType) -> tuple[TensorType, ...]:
        return tuple(map(bucket.with_shape, self.shapes))

    def compute(self, bucket: Array) -> tuple[Array, ...]:
        return _unpacked(bucket, self.shapes, self.ranks)


class AssignShards(BucketCopy, Assignment):
    """Stores the tensors in a bucket, which is its last input, in the variables before that."""

    ranks: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[:-1]

    def compute(self, *operands: Array) -> tuple[Array, ...]:
        *variables, bucket = operands
        return _unpacked(bucket, [each.shape for each in variables], self.ranks)
