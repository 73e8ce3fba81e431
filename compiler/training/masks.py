"""Tells the masks among a graph's weights, which an exporter stores just as it stores parameters."""

from collections.abc import Iterable

import numpy as np

from npulab.compiler.graph import Graph, Value
from npulab.compiler.ops.attention import Attention
from npulab.compiler.ops.reduction import Normalizer
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import View
from npulab.simulator.program.work import OpClass

HIDING = -9984
"""Models hide a score by adding -10,000 or less. This is -10,000 in bfloat16."""
_PASSING_ON = (OpClass.ELEMENTWISE, OpClass.CAST, OpClass.COPY, OpClass.TRANSPOSE)


def masks_among(weights: Iterable[Value], graph: Graph) -> set[Value]:
    """A mask goes into scores element by element, and holds hiding values, or is a matrix of zeros and ones.

    No other weight is read, so a timing-only run stays clear of the large ones.
    """
    scores = _in_scores(graph)
    return {value for value in weights if value in scores and _looks_like_a_mask(value)}


def _in_scores(graph: Graph) -> set[Value]:
    """The values that reach a softmax element by element. An output may reach the loss's."""
    found = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if isinstance(node.op, Attention):
            found.update(node.inputs[3:])
        elif isinstance(node.op, Normalizer) or (
            (isinstance(node.op, View) or node.op.op_class in _PASSING_ON) and not found.isdisjoint(node.outputs)
        ):
            found.update(node.inputs)
    return found


def _looks_like_a_mask(value: Value) -> bool:
    if not isinstance(value.op, Constant) or not value.op.weight.has_values:
        return False
    values = value.op.weight.load()
    zeros, ones = np.count_nonzero(values == 0), np.count_nonzero(values == 1)
    is_pattern = value.type.rank > 1 and min(zeros, ones) > 0 and zeros + ones == values.size
    return is_pattern or bool((values <= HIDING).any())
