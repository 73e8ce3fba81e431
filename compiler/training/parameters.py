"""Finds a model's parameters and running statistics, before any pass can fold or merge them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from npulab.compiler.graph import Graph, Node, Value, origin
from npulab.compiler.ops.normalization import BatchNormalization
from npulab.compiler.ops.storage import Constant, Variable
from npulab.compiler.ops.training import UpdateStatistics
from npulab.compiler.ops.views import Identity
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.errors import InputError, some
from npulab.simulator.tensors import is_float

_STATISTICS = slice(3, 5)


@dataclass(frozen=True)
class Weights:
    """The source model's names for its float weights, scalars apart."""

    parameters: tuple[str, ...]
    statistics: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters + self.statistics


def find_weights(graph: Graph) -> Weights:
    """A weight that only ever serves as a batch norm's running mean or variance is a statistic."""
    original: dict[Value, Value] = {}
    computed_with: set[Value] = set()
    for node in graph.nodes:
        inputs = [original.get(value, value) for value in node.inputs]
        if isinstance(node.op, Identity):  # exporters store equal weights once, and repeat them so
            original[node.output] = inputs[0]
        else:
            computed_with.update(inputs[: _STATISTICS.start] if isinstance(node.op, BatchNormalization) else inputs)
    computed_with.update(original.get(value, value) for value in graph.outputs.values())
    names = {value: name for value in graph.readers if (name := _weight_name(value))}
    return Weights(
        parameters=tuple(name for value, name in names.items() if value in computed_with),
        statistics=tuple(name for value, name in names.items() if value not in computed_with),
    )


def weights_in_bodies(graph: Graph) -> dict[str, Node]:
    """The weights that a branch or loop reads without being given them, each with the outermost such node."""
    found: dict[str, Node] = {}
    for node in graph.nodes:
        for body in node.op.subgraphs.values():
            found |= dict.fromkeys([*filter(None, map(_weight_name, body.readers)), *weights_in_bodies(body)], node)
    return found


def _weight_name(value: Value) -> str:
    op = value.op
    return op.name if isinstance(op, Constant | Variable) and is_float(value.dtype) and value.type.rank else ""


def matches(name: str, *patterns: str) -> bool:
    """A pattern is a name, or has wildcards as a file name may."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def require_matches(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if pattern not in names and not any(matches(name, pattern) for name in names):
            raise InputError(f"no parameter matches {pattern!r}; the parameters are {some(map(repr, names)) or 'none'}")


def in_training_mode(graph: Graph, weights: Weights) -> Graph:
    """Weights become variables, and batch norms use the batch's statistics and keep the running ones up to date."""
    variables, statistics = set(weights.names), set(weights.statistics)
    effects: list[Node] = []

    def convert(node: Node, copy: Node) -> Node:
        match node.op:
            case Constant(weight, name) | Variable(weight, name) if name in variables:
                effects.append(Variable(weight, name).node(after=copy.after))  # held even if the loss does not need it
                return effects[-1]
            case BatchNormalization() as norm if node.inputs[_STATISTICS]:
                x, scale, bias, *running = copy.inputs
                if all(_is_tracked(value, graph, statistics) for value in node.inputs[_STATISTICS]):
                    with origin(node.origin.derived("statistics")):
                        effects.append(UpdateStatistics(norm.momentum).node(*running, x))
                return BatchNormalization(norm.epsilon, training_mode=True).node(x, scale, bias, after=copy.after)
        return copy

    converted = rebuild(graph, convert)
    return replace(converted, effects=(*converted.effects, *effects))


def _is_tracked(value: Value, graph: Graph, statistics: Collection[str]) -> bool:
    """A statistic that several batch norms share can follow none of them."""
    return _weight_name(value) in statistics and len(graph.readers[value]) == 1
