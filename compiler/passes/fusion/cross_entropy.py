"""Cross-entropy: a log-softmax, of which a loss picks one class in each row."""

import math

from npulab.compiler.graph import Value
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.cross_entropy import SoftmaxCrossEntropy
from npulab.compiler.ops.indexing import GatherElements
from npulab.compiler.ops.logic import Equal, Not, Where, cast_if_needed
from npulab.compiler.ops.reduction import LogSoftmax
from npulab.compiler.ops.shapes import axis_of, replaced
from npulab.compiler.ops.views import reshape
from npulab.compiler.passes.fusion.heads import transposed
from npulab.compiler.passes.fusion.matching import before_widening, viewed

_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


def fuse_cross_entropy(value: Value, *, widens: bool = False) -> Value | None:
    """A kernel that `widens` also takes in the cast of half-precision logits. Weights and the mean stay outside."""
    match value:
        case Value(GatherElements(axis), [log_odds, target]) if _is_loss(value, target):
            axis = axis_of(axis, value.type.rank)
            if target.shape == replaced(log_odds.shape, axis, 1) and (logits := _logits(log_odds, axis)):
                logits = reshape(before_widening(viewed(logits)), logits.shape) if widens else logits
                losses = SoftmaxCrossEntropy()(logits, reshape(target, logits.shape[:-1]))
                return cast_if_needed(Neg()(reshape(losses, value.shape)), value.dtype)
    return None


def _is_loss(picked: Value, target: Value) -> bool:
    """Any other lookup may count its indices from the end. A loss shows itself by leaving out an ignored target."""
    match viewed(target):
        case Value(Where(), [Value(Equal()) | Value(Not(), [Value(Equal())]), _, _]):
            return True
    return picked.node.origin.op_type in _LOSSES


def _logits(log_odds: Value, axis: int) -> Value | None:
    """The logits behind `log_odds`, with the classes moved from `axis` to the end."""
    order = (*replaced(tuple(range(log_odds.type.rank)), axis), axis)
    if logits := _normalized_along(log_odds, axis):
        return transposed(logits, order)
    return _normalized_along(transposed(log_odds, order), log_odds.type.rank - 1)


def _normalized_along(log_odds: Value, axis: int) -> Value | None:
    match viewed(log_odds):
        case Value(LogSoftmax(own), [logits]):
            ours, theirs = logits.shape[own:], log_odds.shape[axis:]
            if (ours[0], math.prod(ours)) == (theirs[0], math.prod(theirs)):
                return reshape(viewed(logits), log_odds.shape)
    return None
