"""Tells the masks among a graph's weights, which an exporter stores just as it stores parameters."""

from collections.abc import Callable, Iterable

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.activations import Exp
from npulab.compiler.ops.attention import HIDING, Attention
from npulab.compiler.ops.indexing import Lookup
from npulab.compiler.ops.reduction import Normalizer
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import View
from npulab.simulator.program.work import OpClass

_MOVING = (OpClass.CAST, OpClass.COPY, OpClass.TRANSPOSE)


def masks_among(weights: Iterable[Value], graph: Graph) -> set[Value]:
    """A mask is applied element by element. It holds hiding values, or is a matrix of zeros and one other value.

    No other weight is read, so a timing-only run stays clear of the large ones.
    """
    in_scores = applied_to_scores(graph, graph.outputs.values())  # an output may be the scores of the loss's softmax
    applied = _leading_to((value for node in filter(_combines, graph.nodes) for value in node.inputs), graph, _moves)
    candidates = (value for value in weights if value in in_scores or (value in applied and value.type.rank > 1))
    return set(filter(_looks_like_a_mask, candidates))


def applied_to_scores(graph: Graph, more_scores: Iterable[Value] = ()) -> set[Value]:
    """The values that reach the scores of a softmax element by element."""
    masking = [value for node in graph.nodes if isinstance(node.op, Attention) for value in node.inputs[3:]]
    scores = [value for node in graph.nodes if isinstance(node.op, Normalizer | Exp) for value in node.inputs]
    return _leading_to([*masking, *scores, *more_scores], graph, lambda node: _moves(node) or _combines(node))


def _moves(node: Node) -> bool:
    """A square table may be a causal mask, whose rows are picked by position."""
    if isinstance(node.op, Lookup):
        return len(set(node.inputs[0].shape[-2:])) == 1
    return isinstance(node.op, View) or node.op.op_class in _MOVING


def _combines(node: Node) -> bool:
    return node.op.op_class is OpClass.ELEMENTWISE and not isinstance(node.op, View)


def _leading_to(values: Iterable[Value], graph: Graph, passes_on: Callable[[Node], bool]) -> set[Value]:
    found = set(values)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs) and passes_on(node):
            found.update(node.inputs)
    return found


def _looks_like_a_mask(value: Value) -> bool:
    if not isinstance(value.op, Constant) or not value.op.weight.has_values:
        return False
    values = value.op.weight.load()
    others = values[values != 0]
    is_pattern = value.type.rank > 1 and 0 < others.size < values.size and (others == others[0]).all()
    return bool(is_pattern or (others <= HIDING).any())
