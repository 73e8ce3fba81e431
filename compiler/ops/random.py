"""Random ops. The runtime hands each a generator that depends only on the seed, node, rank, step and trip."""

import zlib
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from numpy.random import Generator

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.sharding import ShardingRule
from npulab.compiler.ops.arithmetic import scaled
from npulab.compiler.ops.logic import Where
from npulab.compiler.ops.shapes import floating
from npulab.compiler.ops.storage import scalar
from npulab.simulator.program.tensors import Array, DType, TensorType
from npulab.simulator.program.work import OpClass


class Random(Op, abstract=True):
    op_class = OpClass.FILL

    seed: float | None = None
    """A number that is mixed into the run's seed."""
    _: KW_ONLY
    alike: tuple[tuple[int, int], ...] = ()
    """The stride and size of each axis of a mesh along which ranks replicate the op, and so must draw alike."""

    def fold(self, node: Node, types: Sequence[TensorType]) -> None:
        return None

    def generator(self, seed: int, node: str, rank: int, step: int, trip: int) -> Generator:
        for stride, ranks in sorted(self.alike, reverse=True):  # the rank's number in a mesh without those axes
            rank = rank // (stride * ranks) * stride + rank % stride
        key = [seed, zlib.crc32(f"{node} {self.seed}".encode()), rank, step]
        return np.random.default_rng([*key, trip] if trip else key)


class Distribution(Random, abstract=True):
    """Takes its shape, and its dtype unless it has one, from an input if there is one."""

    shape: tuple[int, ...] = ()
    dtype: DType | None = None

    def infer(self, like: TensorType | None = None) -> TensorType:
        if min(self.shape, default=0) < 0:
            raise ShapeError(f"cannot draw a shape of {list(self.shape)}")
        like = like or TensorType(np.dtype(np.float32), self.shape)
        return like if self.dtype is None else like.with_dtype(self.dtype)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return ()

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node) if node.inputs else ShardingRule()

    def _shape(self, like: Array | None) -> tuple[int, ...]:
        return self.shape if like is None else like.shape


class RandomNormal(Distribution):
    mean: float = 0.0
    scale: float = 1.0

    def compute(self, like: Array | None = None, *, rng: Generator) -> Array:
        return rng.normal(self.mean, self.scale, self._shape(like))


class RandomNormalLike(RandomNormal):
    pass


class RandomUniform(Distribution):
    low: float = 0.0
    high: float = 1.0

    def compute(self, like: Array | None = None, *, rng: Generator) -> Array:
        return rng.uniform(self.low, self.high, self._shape(like))


class RandomUniformLike(RandomUniform):
    pass


class Bernoulli(Distribution):
    def compute(self, probability: Array, *, rng: Generator) -> Any:
        return rng.random(probability.shape) < probability


class Multinomial(Random):
    sample_size: int = 1
    dtype: DType | None = None

    def infer(self, logits: TensorType) -> TensorType:
        if logits.rank != 2 or self.sample_size < 1:
            raise ShapeError(f"needs [batch, classes] and a positive sample_size, got {logits} and {self.sample_size}")
        return TensorType(np.dtype(np.int32) if self.dtype is None else self.dtype, (logits.shape[0], self.sample_size))

    def compute(self, logits: Array, *, rng: Generator) -> Any:
        batch, classes = logits.shape
        return np.argmax(logits[:, None] + rng.gumbel(size=(batch, self.sample_size, classes)), -1)


class RandomSeed(Random):
    """A number from which a kernel and its gradient can make the same draws."""

    domain = None

    def infer(self) -> TensorType:
        return TensorType(np.dtype(np.int64), ())

    def compute(self, *, rng: Generator) -> Any:
        return rng.integers(1 << 62)


class Dropout(Random):
    """Dropout in training mode. In any other it changes nothing, and the importer makes no node for it."""

    vector_instructions = 3
    op_class = OpClass.ELEMENTWISE

    ratio: float = 0.5
    training_mode: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        if not 0 <= self.ratio < 1:
            raise ShapeError(f"the ratio must lie in [0, 1), got {self.ratio}")
        return floating(x), x.with_dtype(bool)

    def compute(self, x: Array, *, rng: Generator) -> tuple[Any, Any]:
        kept = rng.random(x.shape) >= self.ratio
        return x * kept / (1 - self.ratio), kept

    def gradient(self, node: Node, grad: Value, _: None) -> Sequence[Value]:
        return [Where()(node.outputs[1], scaled(grad, 1 / (1 - self.ratio)), scalar(0, grad))]

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node)


class DropoutDoMask(Op):
    """A `Dropout`'s result, from its input and the mask that it drew."""

    domain = None

    ratio: float

    def infer(self, x: TensorType, kept: TensorType) -> TensorType:
        return x

    def compute(self, x: Array, kept: Array) -> Any:
        return x * kept / (1 - self.ratio)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node)
