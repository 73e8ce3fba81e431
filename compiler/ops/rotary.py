"""Rotary position embedding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.graph.sharding import LocalPart, ShardingRule
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.arithmetic import mul
from npulab.compiler.ops.indexing import require_in_range
from npulab.compiler.ops.shapes import common_dtype, floating, require_broadcasts_to
from npulab.compiler.ops.storage import scalar
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import Work


class RotaryEmbedding(Op):
    """Turns pairs of each head's features. The tables have a row for each token, or for each of the `positions`."""

    vector_instructions = 4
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

    def work(self, inputs: Types, outputs: Types) -> Work:
        """The work on each token's heads. The chip's kernel reads an angle for each feature of each token."""
        x, cos = inputs[:2]
        heads = x.shape[1] if x.rank == 4 else self.num_heads
        tokens, depth = x.shape[0] * x.shape[-2], x.shape[3] if x.rank == 4 else x.shape[2] // heads
        turned, angles = x.with_shape((tokens, heads, depth)), cos.with_shape((tokens, 1, depth))
        return super().work((turned, angles, angles), (turned,))

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        """Turn the gradient back. The tables count as fixed."""
        _, cos, sin, *positions = node.inputs
        return self(grad, cos, Neg()(sin), *positions), *[None] * (2 + len(positions))

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[1].shape[0] if position == 3 else None

    def sharding(self, node: Node) -> ShardingRule:
        is_by_head, has_positions = node.output.type.rank == 4, len(node.inputs) == 4
        x, table = "bhs." if is_by_head else "bsh", "" if has_positions else "bs."
        return ShardingRule([x, table, table, "bs"], [x], units={} if is_by_head else {"h": self.num_heads})

    def local(self, part: LocalPart) -> Op:
        return replace(self, num_heads=self.num_heads // part.ranks) if part.label == "h" else self


class RotaryMul(Op):
    """`x * cos + concat(-x[half:], x[:half]) * sin`, as models spell it out: the tables are any that broadcast."""

    domain = None
    vector_instructions = RotaryEmbedding.vector_instructions
    layouts = staticmethod(plain)

    def infer(self, x: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        if not x.rank or x.shape[-1] % 2:
            raise ShapeError(f"cannot turn the features of {x} in pairs")
        for table in (cos, sin):
            require_broadcasts_to(table, x.shape, "a table")
        return x.with_dtype(common_dtype(floating(x), cos, sin))

    def compute(self, x: Array, cos: Array, sin: Array) -> Any:
        return x * cos + _quarter_turn(x) * sin

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        x, cos, sin = node.inputs
        turned = self(x, scalar(0, x), scalar(1, x))
        return RotaryMulGrad()(grad, cos, sin), mul(grad, x), mul(grad, turned)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node, [-1])


class RotaryMulGrad(Op):
    domain = None
    vector_instructions = RotaryEmbedding.vector_instructions
    layouts = staticmethod(plain)

    def infer(self, grad: TensorType, cos: TensorType, sin: TensorType) -> TensorType:
        return RotaryMul().infer(grad, cos, sin)

    def compute(self, grad: Array, cos: Array, sin: Array) -> Any:
        return grad * cos - _quarter_turn(grad * sin)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node, [-1])


def _quarter_turn(x: Array) -> Array:
    front, back = np.split(x, 2, -1)
    return np.concatenate([-back, front], -1)
