"""What an attention kernel does as it loads and stores: repeating the heads of keys and values, and moving heads."""

import math
from collections.abc import Sequence
from dataclasses import replace

from npulab.compiler.graph import Value
from npulab.compiler.graph.nodes import with_gaps
from npulab.compiler.ops.arithmetic import Expand
from npulab.compiler.ops.attention import Attention
from npulab.compiler.ops.movement import Tile, Transpose
from npulab.compiler.ops.shapes import replaced
from npulab.compiler.ops.views import reshape
from npulab.compiler.passes.fusion.matching import folded, viewed

HEADS_AND_SEQUENCE = (0, 2, 1, 3)


def absorb_repeats(value: Value) -> Value | None:
    """Grouped queries read their keys and values where they lie."""
    match value:
        case Value(Attention(layout=layout) as op, [q, k, v, *limits]):
            keys, values = (_unrepeated(x, layout.index("N")) for x in (k, v))
            if keys and values and keys.shape[:3] == values.shape[:3]:
                return op(*with_gaps([q, keys, values, *limits], value.node.absent))
    return None


def absorb_head_moves(value: Value) -> Value | None:
    """Attention whose heads are moved out of the sequence, and back, runs on them side by side."""
    context = _behind_views(value.inputs[0]) if value.op == Transpose(HEADS_AND_SEQUENCE) else value
    match context:
        case Value(Attention(layout="BNSD") as op, [q, k, v, *limits]):
            saved = (context is not value) + sum(map(_moves_saved, (q, k, v)))
            if saved > 0 and (context is not value or _lies_alike(value)):
                moved = [transposed(x, HEADS_AND_SEQUENCE) for x in (q, k, v)]
                arguments = with_gaps([*moved, *limits], context.node.absent)
                return reshape(replace(op, layout="BSND")(*arguments), value.shape)
    return None


def transposed(x: Value, axes: Sequence[int]) -> Value:
    """`x` with its axes in this order. A transpose that made `x` is merged, and one that moves nothing is a view."""
    axes, shape = [axis % x.type.rank for axis in axes], [x.shape[axis] for axis in axes]
    inner = viewed(x)
    if isinstance(inner.op, Transpose):
        order = inner.op.axes(inner.type.rank)
        if inner.shape == x.shape:
            x, axes = inner.inputs[0], [order[axis] for axis in axes]
        elif inner.shape[-2:] == x.shape[-2:] and axes[:-2] == list(range(len(axes) - 2)):  # the batch is folded
            x, axes = inner.inputs[0], [*order[:-2], *(order[axis - len(shape)] for axis in axes[-2:])]
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return folded(reshape(x if moved == sorted(moved) else Transpose(tuple(axes))(x), shape))


def _behind_views(x: Value) -> Value:
    return inner if (inner := viewed(x)).shape == x.shape else x


def _lies_alike(x: Value) -> bool:
    """Whether it has the same bytes in both layouts, as with one head or one token."""
    return 1 in x.shape[1:3]


def _moves_saved(x: Value) -> int:
    """How many transposes fewer it takes to have `x` as BSND."""
    if isinstance(op := _behind_views(x).op, Transpose):
        return op.perm == HEADS_AND_SEQUENCE
    return 0 if x.weight or _lies_alike(x) else -1


def _unrepeated(x: Value, heads: int) -> Value | None:
    """The tensor of which `x` has several copies of each head in a row, along the axis `heads`."""
    match _behind_views(x):
        case Value(Transpose() as move, [inner]):
            found = _before_repeat(inner, move.axes(x.type.rank)[heads])
            return found and transposed(found, move.axes(x.type.rank))
    return _before_repeat(x, heads)


def _before_repeat(x: Value, heads: int) -> Value | None:
    match viewed(x):
        case Value(Expand() | Tile(), [once]) as copies if once.type.size:
            sizes = (1,) * (copies.type.rank - once.type.rank) + once.shape
            grown = [axis for axis, size in enumerate(sizes) if size != copies.shape[axis]]
            if len(grown) == 1 and sizes[axis := grown[0]] == 1:
                group, left = divmod(x.shape[heads], copies.shape[axis])
                if not left and math.prod(sizes[axis + 1 :]) == math.prod(x.shape[heads + 1 :]):
                    return reshape(viewed(once), replaced(x.shape, heads, group))
    return None
