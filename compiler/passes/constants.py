"""Constants: those that a pass may read, and whether each belongs to its model or to the runtime that outlives it."""

import hashlib

from npulab.compiler.graph import Graph, Node, Value, Weight
from npulab.compiler.graph.nodes import with_gaps
from npulab.compiler.graph.op import Folded
from npulab.compiler.graph.weights import Expression, Fill, Stored
from npulab.compiler.ops.storage import Constant, Variable
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.program.tensors import SMALL_BYTES, Array, is_float

_MAX_FOLDED_OPS = 64


def small_weight(weight: Weight) -> Array | None:
    """Its elements, if they are known and can be had without reading a file or a large weight."""
    pending = [weight]
    for _ in range(_MAX_FOLDED_OPS):
        part = pending.pop()
        if part.type.nbytes > SMALL_BYTES or not isinstance(part.source, Stored | Fill | Expression):
            return None
        pending += part.operands
        if not pending:
            return weight.load()
    return None


def unfolded(value: Value) -> Value:
    """A folded constant as the last op that went into it, on constants, so that a rule can match that."""
    match value.op:
        case Constant(Weight(source=Folded() as source)):
            operands = with_gaps([Constant(operand)() for operand in source.operands], source.absent)
            return source.op.node(*operands).outputs[source.index]
    return value


def share_named_constants(graph: Graph) -> Graph:
    """The source's own weights become variables, so that the model sees what another trains."""

    def share(node: Node, copy: Node) -> Node:
        match node.op:
            case Constant(weight, name, learnt) if name and (learnt or not _is_incidental(weight)):
                return Variable(weight, name).node(after=copy.after)
        return copy

    return rebuild(graph, share)


def _is_incidental(weight: Weight) -> bool:
    """Exporters number their scalars, shapes and indices, so two models use one name for different values."""
    return not weight.type.rank or (not is_float(weight.type.dtype) and weight.type.nbytes <= SMALL_BYTES)


def share_small_constants(graph: Graph) -> Graph:
    """Other constants have no name that means the same in two models, so they are shared by their contents."""
    shared: dict[str, Node] = {}

    def share(node: Node, copy: Node) -> Node:
        if not isinstance(node.op, Constant) or node.after or (content := node.op.weight.small_content()) is None:
            return copy
        name = f"constant {node.output.type} {hashlib.sha256(content).hexdigest()[:16]}"
        return shared.setdefault(name, Variable(node.op.weight, name).node())

    return rebuild(graph, share)
