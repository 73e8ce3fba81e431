"""Finds what there is to train in a graph, before any pass can fold or merge its weights."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from npulab.compiler.graph import Graph, Node, Value, origin
from npulab.compiler.ops.indexing import Gather
from npulab.compiler.ops.normalization import BatchNormalization
from npulab.compiler.ops.storage import Constant, Variable
from npulab.compiler.ops.training import UpdateStatistics
from npulab.compiler.ops.views import Identity, StopGradient
from npulab.compiler.passes.rewrite import rebuild
from npulab.compiler.training.masks import masks_among
from npulab.compiler.training.trainable import Trainable
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.tensors import is_float

_STATISTICS = slice(3, 5)
_ONNX_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


def trainable_graph(graph: Graph, frozen: Sequence[str]) -> Trainable:
    """Where the source does not say what it learns, that is every named float weight but scalars and masks."""
    names = {value: name for value in graph.readers if (name := _weight_name(value))}
    statistics = _statistics(graph, names)
    parameters = [value for value in names if value not in statistics and _is_learnt(value) is not False]
    settings = masks_among([value for value in parameters if not _is_learnt(value)], graph) | _class_weights(graph)
    fixed = {value for value, name in names.items() if matches(name, *frozen)}
    return Trainable(
        graph=_in_training_mode(graph, names, statistics - fixed),
        weights={name: name for name in names.values()},
        freezable=[*names.values(), *weights_in_bodies(graph)],
        trained=tuple(names[value] for value in parameters if value not in fixed and value not in settings),
    )


def weights_in_bodies(graph: Graph) -> dict[str, Node]:
    """The weights that a branch or loop reads without being given them, each with the outermost such node."""
    found: dict[str, Node] = {}
    for node in graph.nodes:
        for body in node.op.subgraphs.values():
            found |= dict.fromkeys([*filter(None, map(_weight_name, body.readers)), *weights_in_bodies(body)], node)
    return found


def matches(name: str, *patterns: str) -> bool:
    """A pattern is a name, or has wildcards as a file name may."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def require_matches(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if pattern not in names and not any(matches(name, pattern) for name in names):
            raise InputError(f"no parameter matches {pattern!r}; the parameters are {some(map(repr, names)) or 'none'}")


def _is_learnt(value: Value) -> bool | None:
    return value.op.learnt if isinstance(value.op, Constant) else None


def _weight_name(value: Value) -> str:
    may_be_one = is_float(value.dtype) and (value.type.rank or _is_learnt(value))
    return value.op.name if may_be_one and isinstance(value.op, Constant | Variable) else ""


def _statistics(graph: Graph, weights: Iterable[Value]) -> set[Value]:
    """The weights that only ever serve as a batch norm's running mean or variance."""
    computed_with = set(map(_original, graph.outputs.values()))
    for node in graph.nodes:
        if not isinstance(node.op, Identity):
            operands = node.inputs[: _STATISTICS.start] if isinstance(node.op, BatchNormalization) else node.inputs
            computed_with.update(map(_original, operands))
    return set(weights) - computed_with


def _class_weights(graph: Graph) -> set[Value]:
    """The weights by which one of ONNX's losses counts each class."""
    lookups = (node for node in graph.nodes if isinstance(node.op, Gather) and node.origin.op_type in _ONNX_LOSSES)
    return {_original(node.inputs[0]) for node in lookups}


def _original(value: Value) -> Value:
    """Exporters store a tied weight once, and repeat it through an Identity."""
    while value.weight and isinstance(value.op, Identity):
        (value,) = value.inputs
    return value


def _in_training_mode(graph: Graph, weights: Collection[Value], moving: Collection[Value]) -> Graph:
    """Weights become variables. A batch norm uses the batch's statistics, and moves the running ones toward them.

    It stays in inference mode if its statistics are frozen, stopped or computed, or if others are in training mode.
    """
    norms = [node.op for node in graph.nodes if isinstance(node.op, BatchNormalization)]
    knows_its_modes = any(norm.training_mode for norm in norms)
    effects: list[Node] = []
    latest: dict[Value, Value] = {}

    def convert(node: Node, copy: Node) -> Node:
        match node.op:
            case Constant(weight, name) | Variable(weight, name) if node.output in weights:
                effects.append(Variable(weight, name).node(after=copy.after))  # held even if the loss does not need it
                latest[node.output] = effects[-1].output
                return effects[-1]
            case BatchNormalization() as norm if running := [_original(each) for each in node.inputs[_STATISTICS]]:
                is_given = any(value not in moving and (value in weights or not value.weight) for value in running)
                is_stopped = any(isinstance(value.op, StopGradient) for value in running)
                if not norm.training_mode and (knows_its_modes or is_given or is_stopped):
                    return copy
                x, scale, bias = copy.inputs[: _STATISTICS.start]
                if all(value in moving for value in running):
                    with origin(node.origin.derived("statistics")):
                        effects.append(UpdateStatistics(norm.momentum).node(*(latest[each] for each in running), x))
                    latest.update(zip(running, effects[-1].outputs, strict=True))
                return BatchNormalization(norm.epsilon, training_mode=True).node(x, scale, bias, after=copy.after)
        return copy

    converted = rebuild(graph, convert)
    return replace(converted, effects=(*converted.effects, *effects))
