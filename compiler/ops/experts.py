"""A mixture of experts: choose each token's experts, sort its copies by expert, multiply, and sum them back.

The sorted rows are as many as the choices, however those fall, so every shape is fixed and no token is dropped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.graph.sharding import ShardingRule
from npulab.compiler.ops.reduction import Softmax
from npulab.compiler.ops.shapes import common_dtype, floating
from npulab.compiler.ops.wrappers import Wrapper
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass, Work

INDEX = np.dtype(np.int32)
NO_ROW = -1
"""The row of a choice that is left to another rank. It adds nothing."""


class MoeGating(Op):
    """Each token's `top_k` likeliest experts, from logits [tokens, experts]: their probabilities, and their numbers."""

    domain = None
    op_class = OpClass.SOFTMAX

    top_k: int
    renormalize: bool = False
    """Whether the chosen probabilities are scaled to add up to 1."""

    def infer(self, logits: TensorType) -> tuple[TensorType, TensorType]:
        if logits.rank != 2 or not 1 <= self.top_k <= logits.shape[1]:
            raise ShapeError(f"cannot choose {self.top_k} experts for each token by the logits {logits}")
        chosen = floating(logits).with_shape((logits.shape[0], self.top_k))
        return chosen, chosen.with_dtype(INDEX)

    def compute(self, logits: Array) -> tuple[Array, Array]:
        experts = np.argsort(-logits, axis=1, kind="stable")[:, : self.top_k]
        return np.take_along_axis(self.probabilities(logits, experts), experts, 1), experts

    def gradient(self, node: Node, grad: Value, _: None) -> Sequence[Value]:
        return [MoeGatingGrad(self)(grad, node.inputs[0], node.outputs[1])]

    def probabilities(self, logits: Array, experts: Array) -> Any:
        """The softmax over all experts or, to renormalise, over the chosen ones alone."""
        if self.renormalize:
            logits = _spread(np.take_along_axis(logits, experts, 1), experts, np.full_like(logits, -np.inf))
        return Softmax().compute(logits)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node, [1])


class MoeGatingGrad(Op):
    domain = None
    op_class = OpClass.SOFTMAX

    forward: MoeGating

    def infer(self, grad: TensorType, logits: TensorType, experts: TensorType) -> TensorType:
        return logits

    def compute(self, grad: Array, logits: Array, experts: Array) -> Any:
        probabilities = self.forward.probabilities(logits, experts)
        weighted = probabilities * _spread(grad, experts, np.zeros_like(logits))
        return weighted - probabilities * weighted.sum(1, keepdims=True)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule.alike(node, [1])


def _spread(chosen: Array, experts: Array, among: Array) -> Array:
    np.put_along_axis(among, experts, chosen, 1)
    return among


class MoePermute(Op):
    """Copies each token [tokens, width] for each expert that it chose, sorted by expert.

    It also gives the row to which each choice went, and how many rows each expert has.
    """

    domain = None
    op_class = OpClass.INDEX
    widens = False

    experts: int

    def infer(self, x: TensorType, choices: TensorType) -> tuple[TensorType, ...]:
        if x.rank != 2 or choices.rank != 2 or choices.shape[0] != x.shape[0]:
            raise ShapeError(f"needs [tokens, width] and each token's experts, got {x} and {choices}")
        return x.with_shape((choices.size, x.shape[1])), choices, TensorType(INDEX, (self.experts,))

    def compute(self, x: Array, choices: Array) -> tuple[Array, ...]:
        order = np.argsort(choices, axis=None, kind="stable")
        rows = np.argsort(order).reshape(choices.shape)
        return x[order // choices.shape[1]], rows, np.bincount(choices.ravel(), minlength=self.experts)

    def gradient(self, node: Node, grad: Value, *_: None) -> Sequence[Value | None]:
        return MoeUnpermute()(grad, node.outputs[1]), None


class MoePermuteOwn(Op):
    """`MoePermute` for the `experts` that the rank at a position holds, into `rows` rows. Others' choices get none."""

    domain = None
    op_class = OpClass.INDEX
    widens = False

    experts: int
    rows: int

    def infer(self, x: TensorType, choices: TensorType, position: TensorType) -> tuple[TensorType, ...]:
        copies, *others = MoePermute(self.experts).infer(x, choices)
        return copies.with_shape((self.rows, x.shape[1])), *others

    def compute(self, x: Array, choices: Array, position: Array) -> tuple[Array, ...]:
        is_own = choices // self.experts == position
        own_first = np.where(is_own, choices % self.experts, self.experts)
        copies, rows, counts = MoePermute(self.experts + 1).compute(x, own_first)
        if (held := int(is_own.sum())) > self.rows:
            raise ShapeError(f"its experts were chosen {held} times, and it was planned for {self.rows}")
        return np.pad(copies[:held], ((0, self.rows - held), (0, 0))), np.where(is_own, rows, NO_ROW), counts[:-1]


class MoeRegroup(Op):
    """Sorts by expert the rows that came from `ranks` ranks, each of which had sorted its own; or it sorts them `back`.

    The counts are by rank and then by expert. Rows beyond their sum stay where they are.
    """

    domain = None
    op_class = OpClass.INDEX
    widens = False

    ranks: int
    back: bool = False

    def infer(self, x: TensorType, counts: TensorType) -> TensorType:
        if x.rank != 2 or counts.size % self.ranks:
            raise ShapeError(f"needs [rows, width] and the counts of {self.ranks} ranks, got {x} and {counts}")
        return x

    def compute(self, x: Array, counts: Array) -> Array:
        experts = np.repeat(np.arange(counts.size) % (counts.size // self.ranks), counts)
        order = np.argsort(experts, kind="stable")
        return np.concatenate([x[np.argsort(order) if self.back else order], x[len(order) :]])

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        return replace(self, back=not self.back)(grad, node.inputs[1]), None

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule(linear=[(0,)])


class MoeUnpermute(Op):
    """Sums each token's `rows` of the sorted copies, each times its probability if those are given."""

    domain = None
    op_class = OpClass.INDEX

    def infer(self, x: TensorType, rows: TensorType, probabilities: TensorType | None = None) -> TensorType:
        if x.rank != 2 or rows.rank != 2 or (probabilities or rows).shape != rows.shape:
            raise ShapeError(f"needs a row of {x}, and perhaps a probability, for each choice; got {rows}")
        return TensorType(common_dtype(floating(x), probabilities), (rows.shape[0], x.shape[1]))

    def compute(self, x: Array, rows: Array, probabilities: Array | None = None) -> Any:
        copies = x[rows]
        copies[rows == NO_ROW] = 0
        return copies.sum(1) if probabilities is None else np.einsum("tkw,tk->tw", copies, probabilities)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        by_x, by_probability = MoeUnpermuteGrad().node(grad, *node.inputs).outputs
        return by_x, None, by_probability

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule(linear=[(0,)])


class MoeUnpermuteGrad(Op):
    domain = None
    op_class = OpClass.INDEX

    def infer(
        self, grad: TensorType, x: TensorType, rows: TensorType, probabilities: TensorType
    ) -> tuple[TensorType, ...]:
        return x, probabilities

    def compute(self, grad: Array, x: Array, rows: Array, probabilities: Array) -> tuple[Array, Array]:
        by_x = np.empty_like(x)
        by_x[rows] = grad[:, None] * probabilities[..., None]
        return by_x, np.einsum("tkw,tw->tk", x[rows], grad)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule(linear=[(1,)], unsummed=[0])


def groups_of(counts: Array) -> Iterator[tuple[int, slice]]:
    """Yield each expert that has rows, with those rows."""
    ends = np.cumsum(counts).tolist()
    return ((expert, slice(ends[expert] - counts[expert], ends[expert])) for expert in np.flatnonzero(counts).tolist())


class ExpertMatMul(Op):
    """Multiplies each expert's `counts` rows of `x` by its matrix. An expert with no rows is never read."""

    domain = None
    op_class = OpClass.MATMUL
    type_name = "GroupedMatmul"
    widens = False  # a kernel widens only the matrices that it reads
    layouts = staticmethod(plain)

    transB: bool = False

    def infer(self, x: TensorType, matrices: TensorType, counts: TensorType) -> TensorType:
        depth, columns = matrices.shape[:-3:-1] if self.transB else matrices.shape[-2:]
        if (x.rank, matrices.rank) != (2, 3) or x.shape[1] != depth or counts.shape != matrices.shape[:1]:
            raise ShapeError(f"needs [rows, k], [experts, k, n] and [experts], got {x}, {matrices} and {counts}")
        return TensorType(common_dtype(floating(x), matrices), (x.shape[0], columns))

    def compute(self, x: Array, matrices: Array, counts: Array) -> Array:
        matrices, wide = matrices.mT if self.transB else matrices, np.promote_types(x.dtype, np.float32)
        product = np.zeros((len(x), matrices.shape[2]), wide)
        for expert, rows in groups_of(counts):
            product[rows] = x[rows].astype(wide, copy=False) @ matrices[expert].astype(wide, copy=False)
        return product

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        x, matrices, counts = node.inputs
        factors = (grad, x) if self.transB else (x, grad)
        return ExpertMatMul(not self.transB)(grad, matrices, counts), ExpertMatMulGrad()(*factors, counts), None

    def work(self, inputs: Types, outputs: Types) -> Work:
        return replace(super().work(inputs, outputs), sized_by=2)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule([".k", ".nk" if self.transB else ".kn"], [".n"])


class ExpertMatMulGrad(Op):
    """For each expert, the product of its rows of `a`, transposed, with its rows of `b`: its matrix's gradient."""

    domain = None
    op_class = OpClass.MATMUL
    type_name = "GroupedMatmulGrad"
    layouts = staticmethod(plain)

    def infer(self, a: TensorType, b: TensorType, counts: TensorType) -> TensorType:
        return TensorType(common_dtype(a, b), (counts.size, a.shape[1], b.shape[1]))

    def compute(self, a: Array, b: Array, counts: Array) -> Array:
        products = np.zeros((len(counts), a.shape[1], b.shape[1]), a.dtype)
        for expert, rows in groups_of(counts):
            products[expert] = a[rows].T @ b[rows]
        return products

    def work(self, inputs: Types, outputs: Types) -> Work:
        """The work of as many products as there are experts, on an even share of the rows each."""
        (a, b, counts), rows = inputs, -(-inputs[0].shape[0] // inputs[2].size)
        factors = a.with_shape((counts.size, a.shape[1], rows)), b.with_shape((counts.size, rows, b.shape[1]))
        return replace(super().work(factors, outputs), sized_by=2)

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule([".m", ".n"], [".mn"])


class OnHeldRows(Wrapper):
    """A kernel whose `ragged` operands have room for more rows than they hold. Its last input counts those."""

    ragged: tuple[int, ...]
    """Positions among the op's inputs and then its outputs."""

    def shown(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return inputs[:-1]

    def shown_types(self, inputs: Types) -> Types:
        return inputs[:-1]

    def work(self, inputs: Types, outputs: Types) -> Work:
        return replace(super().work(inputs, outputs), sized_by=len(inputs) - 1, ragged=self.ragged)
