"""Reshapes and transposes that a neighbour can do for nothing."""

from dataclasses import replace

from npulab.compiler.graph import Value
from npulab.compiler.ops.matmul import Gemm, MatMul
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.views import View, reshape
from npulab.compiler.passes.fusion.matching import viewed


def merge_views(value: Value) -> Value | None:
    """Views in a row are one, or none."""
    match value:
        case Value(View(), [Value(View())]) if not value.node.after:
            return reshape(viewed(value), value.shape)
    return None


def unfold_rows(value: Value) -> Value | None:
    """Exporters fold the batch into the rows for a product, and unfold it after. That hides the product's epilogue."""
    match value:
        case Value(View(), [Value(MatMul(transA=False) as op, [a, b, *bias]) as product]) if _is_plain(op):
            keeps_columns = value.type.rank > 1 and value.shape[-1:] == product.shape[-1:]
            is_by_column = all(size == 1 for each in bias for size in each.shape[:-1])
            if a.type.rank == b.type.rank == 2 and keeps_columns and is_by_column:
                return op(reshape(viewed(a), (*value.shape[:-1], a.shape[-1])), b, *bias)
    return None


def absorb_operand_transposes(value: Value) -> Value | None:
    match value:
        case Value(MatMul() as op, [a, b, *bias]) if _is_plain(op) and (_swapped(a) or _swapped(b)):
            flagged = replace(op, transA=op.transA != bool(_swapped(a)), transB=op.transB != bool(_swapped(b)))
            return flagged(_swapped(a) or a, _swapped(b) or b, *bias)
    return None


def absorb_result_transpose(value: Value) -> Value | None:
    """`(a @ b).T` is `b.T @ a.T`."""
    match _swapped(value):
        case Value(MatMul() as op, [a, b]) if type(op) is MatMul and min(a.type.rank, b.type.rank) > 1:
            flagged = MatMul(transA=op.transB == bool(_swapped(b)), transB=op.transA == bool(_swapped(a)))
            return flagged(_swapped(b) or b, _swapped(a) or a)
    return None


def _is_plain(op: MatMul) -> bool:
    return type(op) in (MatMul, Gemm)


def _swapped(value: Value) -> Value | None:
    """The tensor of which this is the transpose in its last two axes."""
    rank = value.type.rank
    match value:
        case Value(Transpose() as op, [x]) if op.axes(rank) == (*range(rank - 2), rank - 1, rank - 2):
            return x
    return None
