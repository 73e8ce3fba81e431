"""Matrix products."""

from collections.abc import Sequence
from typing import Any

from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value
from npulab.compiler.graph.layouts import Types
from npulab.compiler.graph.sharding import ShardingRule, labels
from npulab.compiler.ops.arithmetic import scaled
from npulab.compiler.ops.reduction import sum_to_shape
from npulab.compiler.ops.shapes import broadcast, common_dtype, require_broadcasts_to
from npulab.compiler.ops.views import reshape
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import OpClass, Work


def _as_matrices(a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """Return both shapes as matrices: a vector is a row on the left, and a column on the right."""
    return (a if len(a) > 1 else (1, *a)), (b if len(b) > 1 else (*b, 1))


def _as_matrix(type: TensorType, shape: Shape) -> TensorType:
    """Return `type` with `shape`. One that has that shape already keeps its layout."""
    return type if type.plain.shape == shape else type.with_shape(shape)


class MatMul(Op):
    """`a[..., m, k] @ b[..., k, n]`, with batch dimensions broadcast. The cube transposes either side for free."""

    op_class = OpClass.MATMUL

    transA: bool = False
    transB: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if not a.rank or not b.rank:
            raise ShapeError(f"cannot multiply scalars as matrices, got {a} and {b}")
        *batch, rows, columns = self._product_shape(*_as_matrices(a.shape, b.shape))
        matrix = [size for size, operand in ((rows, a), (columns, b)) if operand.rank > 1]
        return TensorType(common_dtype(a, b), (*batch, *matrix))

    def compute(self, a: Array, b: Array) -> Any:
        a, b = a.mT if self.transA else a, b.mT if self.transB else b
        if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product is faster than many small ones
            return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[-1])
        return a @ b

    def work(self, inputs: Types, outputs: Types) -> Work:
        a, b, *bias = inputs
        left, right = _as_matrices(a.plain.shape, b.plain.shape)
        product = _as_matrix(outputs[0], self._product_shape(left, right))
        return super().work((_as_matrix(a, left), _as_matrix(b, right), *bias), (product,))

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        a, b = node.inputs[:2]
        left, right = _as_matrices(a.shape, b.shape)
        product = self._product_shape(left, right)
        if len(right) == 2 and len(left) > 2 and not self.transA and a.type.size:
            # With the batch folded into the rows, the product itself sums a shared weight's gradient.
            rows = a.type.size // left[-1]
            left, product = (rows, left[-1]), (rows, product[-1])
        x, y, g = reshape(a, left), reshape(b, right), reshape(grad, product)
        da = MatMul(self.transB, True)(y, g) if self.transA else MatMul(False, not self.transB)(g, y)
        db = MatMul(True, self.transA)(g, x) if self.transB else MatMul(not self.transA, False)(x, g)
        return reshape(sum_to_shape(da, left), a.shape), reshape(sum_to_shape(db, right), b.shape)

    def sharding(self, node: Node) -> ShardingRule:
        a, b = (value.type.rank for value in node.inputs[:2])
        batch = labels(max(a, b, 2) - 2)
        left = "k" if a == 1 else batch + ("km" if self.transA else "mk")
        right = "k" if b == 1 else batch + ("nk" if self.transB else "kn")
        product = batch + "m" * (a > 1) + "n" * (b > 1)
        return ShardingRule([left, right, product], [product], added=[2])

    def _product_shape(self, a: Shape, b: Shape) -> Shape:
        rows, depth = a[:-3:-1] if self.transA else a[-2:]
        other_depth, columns = b[:-3:-1] if self.transB else b[-2:]
        if depth != other_depth:
            raise ShapeError(f"needs [..., m, k] and [..., k, n], got {list(a)} and {list(b)}")
        return (*broadcast(a[:-2], b[:-2]), rows, columns)


class Gemm(MatMul):
    alpha: float = 1.0
    beta: float = 1.0

    def infer(self, a: TensorType, b: TensorType, c: TensorType | None = None) -> TensorType:
        if b.rank != 2:
            raise ShapeError(f"the second input must be a matrix, got {b}")
        if a.rank == 1 and self.transA:
            raise UnsupportedError("a vector has no transpose")
        product = super().infer(a, b)
        if c:
            require_broadcasts_to(c, product.shape, "the bias")
        return product.with_dtype(common_dtype(a, c))

    def compute(self, a: Array, b: Array, c: Array | None = None) -> Any:
        product = super().compute(a, b)
        product = product if self.alpha == 1 else self.alpha * product
        return product if c is None or not self.beta else product + (c if self.beta == 1 else self.beta * c)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [*super().gradient(node, scaled(grad, self.alpha)), scaled(grad, self.beta)][: len(node.inputs)]
