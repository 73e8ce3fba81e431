"""Causal masks become attributes of their attention, which then skips half its work and reads at most the padding."""

import math
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.graph.nodes import origin, with_gaps
from npulab.compiler.ops.arithmetic import Add, Expand
from npulab.compiler.ops.attention import HIDING, UNBOUNDED, Attention, AttentionGrad
from npulab.compiler.ops.logic import And, Not, Or, Where
from npulab.compiler.ops.movement import Slice
from npulab.compiler.passes.constants import unfolded
from npulab.compiler.passes.fusion.diagonals import diagonals
from npulab.compiler.passes.fusion.matching import either_order, folded, is_view, number
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.program.tensors import Array

_MAX_STEPS = 32


class _Parts(NamedTuple):
    """A mask, as the part that depends only on how far a key is from its query, and the `rest`."""

    seen: Array
    """Whether the keys on each diagonal count."""
    rest: Value | None = None
    added: float | None = None
    """What is added to the score of a hidden key, if the mask is not boolean."""


def absorb_causal_masks(graph: Graph) -> tuple[Graph, int]:
    """It rewrites a gradient kernel as it does the forward one, for a backward pass that came with its model."""
    masked = {node: found for node in graph.nodes if (found := _masked_attention(node))}
    shared, absorbed = cache(_parts), set[Node]()  # layers share a mask, and so share its rest

    def absorb(node: Node, copy: Node) -> Node:
        if node not in masked:
            return copy
        (forward, first), arguments = masked[node], with_gaps(copy.inputs, copy.absent)
        q, k, _, mask = copy.inputs[first : first + 4]
        queries, keys = (forward.by_head(each.type).shape[2] for each in (q, k))
        with origin(node.origin.derived("mask")):
            parts = shared(mask, queries, keys) if queries * keys else None
        if not parts or not (found := _absorbed(forward, mask, parts, queries)):
            return copy
        forward, arguments[first + 3] = found
        while not arguments[-1]:
            arguments.pop()
        absorbed.add(node)
        return (AttentionGrad(forward) if first else forward).node(*arguments, after=copy.after)

    changed = rebuild(graph, absorb) if masked else graph
    return (changed if absorbed else graph), len(absorbed)


def _masked_attention(node: Node) -> tuple[Attention, int] | None:
    """The attention of a node that hides keys by its mask alone, and the position of its queries."""
    forward, first = (node.op.forward, 2) if type(node.op) is AttentionGrad else (node.op, 0)
    if not isinstance(forward, Attention):
        return None
    mask, lengths, *_ = *with_gaps(node.inputs, node.absent)[first + 3 :], None, None
    has_window = forward.left_window_size != UNBOUNDED or forward.right_window_size != UNBOUNDED
    return (forward, first) if mask and not (lengths or forward.is_causal or has_window) else None


def with_causal_mask(op: Attention, mask: Value, queries: int, keys: int) -> tuple[Attention, Value | None] | None:
    """The op with the attributes that say what a causal `mask` does, and what is left of the mask."""
    parts = _parts(mask, queries, keys)
    return parts and _absorbed(op, mask, parts, queries)


def _absorbed(op: Attention, mask: Value, parts: _Parts, queries: int) -> tuple[Attention, Value | None] | None:
    seen, rest, added = parts
    if added is not None and added > -math.inf:
        if op.hidden_score is None and rest and rest.dtype != bool:
            return None  # a row that the rest hides wholly must still give zeros
        op = op.hiding(added, adds=True)
    elif added is not None and op.hidden_score is not None:
        op = op.hiding(added)
    if seen.all():
        return None if rest and rest.type.size >= mask.type.size else (op, rest)
    (visible,) = np.nonzero(seen)
    if not visible.size or visible[-1] - visible[0] >= visible.size:
        return None
    keys, past = len(seen) + 1 - queries, int(visible[-1]) + 1 - queries
    if not 0 <= past <= max(0, keys - queries):
        return None
    window = visible.size - 1 if visible[0] else UNBOUNDED
    return replace(op, is_causal=True, past_length=past, left_window_size=window), rest


def _parts(mask: Value, queries: int, keys: int) -> _Parts | None:
    if mask.dtype == bool:
        return _conditions([(mask, True)], queries, keys)
    if known := _known_offsets(mask := _before_broadcasts(mask), queries, keys):
        return known
    for one, other in either_order(mask, Add):
        if known := _known_offsets(one, queries, keys):
            return known._replace(rest=folded(other))
    match mask:
        case Value(Where(), [condition, a, b]):
            for offsets, added, wanted in ((a, number(b), True), (b, number(a), False)):
                known = _known_offsets(offsets, queries, keys)
                if known and added is not None and added <= HIDING and known.added in (None, added):
                    seen, rest, _ = _conditions([(condition, wanted)], queries, keys)
                    return _Parts(seen & known.seen, rest, added)
    return None


def _known_offsets(mask: Value, queries: int, keys: int) -> _Parts | None:
    """A constant mask that adds zero or one very low number."""
    if (offsets := diagonals(mask, queries, keys)) is None:
        return None
    match np.unique(offsets[offsets != 0].astype(float)).tolist():
        case []:
            return _Parts(offsets == 0)
        case [added] if added <= HIDING:
            return _Parts(offsets == 0, added=added)
    return None


def _conditions(pending: list[tuple[Value, bool]], queries: int, keys: int) -> _Parts:
    """A key counts where each of the `pending` conditions has the truth beside it."""
    seen, others = np.ones(queries + keys - 1, bool), list[tuple[Value, bool]]()
    for _ in range(_MAX_STEPS):
        if not pending:
            break
        condition, wanted = pending.pop()
        if (known := diagonals(condition, queries, keys)) is not None:
            seen &= known == wanted
            continue
        match condition := _before_broadcasts(condition):
            case Value(Not(), [x]) if x.dtype == bool:
                pending.append((x, not wanted))
            case Value(And() | Or() as op, [a, b]) if isinstance(op, And) == wanted and a.dtype == bool:
                pending += (a, wanted), (b, wanted)
            case _:
                others.append((condition, wanted))
    rest = [each if wanted else Not()(each) for each, wanted in (*others, *pending)]
    return _Parts(seen, folded(reduce(And(), rest)) if rest else None)


def _before_broadcasts(mask: Value) -> Value:
    """Go back through what broadcasting does anyway."""
    for _ in range(_MAX_STEPS):
        match mask := unfolded(mask):
            case Value(Expand(), [x]):
                mask = x
            case Value(Slice(steps=steps), [x]) if x.shape == mask.shape and min(steps, default=1) > 0:
                mask = x
            case Value(_, [x]) if is_view(mask) and mask.shape == (1,) * (mask.type.rank - x.type.rank) + x.shape:
                mask = x
            case _:
                break
    return mask
