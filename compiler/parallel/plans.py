"""A tensor-parallel plan: how each parameter is cut. It follows from patterns, and from how a graph uses them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

import numpy as np

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.graph.placements import PARTIAL, Shard
from npulab.compiler.graph.scopes import parameter_scope
from npulab.compiler.graph.sharding import Way
from npulab.compiler.ops.arithmetic import Add
from npulab.compiler.ops.indexing import Gather
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.shapes import replaced
from npulab.compiler.ops.storage import Constant, Variable
from npulab.compiler.ops.views import View
from npulab.simulator.errors import InputError, nearest_divisors, some
from npulab.simulator.program.tensors import Array, is_float
from npulab.simulator.program.work import OpClass


class LayerStyle(StrEnum):
    COLUMN = "column"
    """A layer's output features are cut, and its bias with them."""
    ROW = "row"
    """Its input features, or a table's entries, are cut. Its result is a partial sum."""


@dataclass(frozen=True)
class ParameterCut:
    shard: Shard
    copies: int = 1
    """How many neighbouring ranks hold the same values, where the model has repeated them to go round."""
    size: int | None = None
    """The size of the dimension that is cut, where the model has padded it."""

    def joined(self, shards: Sequence[Array]) -> Array:
        """The source's own parameter, from the shard of each rank."""
        dim, shape = self.shard.dim, shards[0].shape
        runs = [each.reshape(self.shard.flat(shape).blocks, -1) for each in shards[:: self.copies]]
        whole = np.concatenate(runs, 1).reshape(replaced(shape, dim, -1))
        return whole[(*[slice(None)] * dim, slice(self.size))]


Plan: TypeAlias = Mapping[str, ParameterCut]
"""By the name of a constant or a variable."""


def shards_of(graph: Graph, plan: Plan) -> dict[Value, Shard]:
    return {value: plan[name].shard for value, name in _named(graph).items() if name in plan}


def plan_for(
    graph: Graph, styles: Mapping[str, LayerStyle], ranks: int, *, may_miss: bool = False
) -> dict[str, ParameterCut]:
    """The plan that cuts the layers whose weights or modules match a pattern of `styles`. The first match counts.

    Each pattern must match something, unless it `may_miss`.
    """
    names = _named(graph)
    uses = {weight: found for weight in names if (found := _products(graph, weight))}
    chosen: dict[Value, _Use] = {}
    for pattern, style in styles.items():
        if not (matching := dict(_matching(pattern, style, uses, names))) and not may_miss:
            listed = some(map(repr, layer_weights(graph))) or "none"
            raise InputError(f"--shard {pattern}={style} matches no weight of a product or lookup; those are {listed}")
        chosen = matching | chosen
    sizes = {names[weight]: weight.shape[use.dim] for weight, use in chosen.items()}
    if odd := next((weight for weight in chosen if sizes[names[weight]] % ranks), None):
        features = f"{sizes[names[odd]]} {'output' if chosen[odd].style is LayerStyle.COLUMN else 'input'} features"
        advice = nearest_tp(ranks, math.gcd(*sizes.values()))
        raise InputError(f"--tp {ranks} does not divide the {features} of {names[odd]!r}; {advice}")
    cuts = (pair for weight, use in chosen.items() for pair in _layer(graph, weight, use, ranks))
    return {names[value]: ParameterCut(shard) for value, shard in cuts if value in names}


def layer_weights(graph: Graph) -> list[str]:
    """The names of the weights that a plan can cut."""
    return [name for weight, name in _named(graph).items() if _products(graph, weight)]


def nearest_tp(ranks: int, divided: int, works: Callable[[int], bool] = lambda _: True) -> str:
    return f"try --tp {' or '.join(map(str, nearest_divisors(ranks, divided, works)))}"


class _Use(NamedTuple):
    """A product or lookup that takes a weight, and the style that it has if the weight's `dim` is cut."""

    product: Node
    style: LayerStyle
    dim: int


def _named(graph: Graph) -> dict[Value, str]:
    sources = ((node.output, node.op.name) for node in graph.nodes if isinstance(node.op, Constant | Variable))
    return {value: name for value, name in sources if name and is_float(value.dtype)}


def _matching(
    pattern: str, style: LayerStyle, uses: Mapping[Value, Sequence[_Use]], names: Mapping[Value, str]
) -> Iterator[tuple[Value, _Use]]:
    """A weight has the style in the module that the pattern names, or else in its first use, which is forward."""

    def matches(name: str) -> bool:
        return bool(name) and (name == pattern or fnmatchcase(name, pattern))

    for weight, found in uses.items():
        styled = [use for use in found if use.style is style]
        named = [use for use in styled if matches(use.product.origin.scope.module)]
        if named or (styled and (matches(names[weight]) or matches(parameter_scope(names[weight]).module))):
            yield weight, (named or styled)[0]


def _products(graph: Graph, weight: Value) -> list[_Use]:
    """In the graph's order. Of several dimensions with one style, such as heads and their depth, the first is first."""
    found = []
    for dim, size in enumerate(weight.shape if weight.type.rank > 1 else ()):
        for node, position, _, way in _followed(graph, weight, Shard(dim), size, _only_moves):
            is_factor = node.op.op_class in (OpClass.MATMUL, OpClass.CONV) and position < 2
            if way and (is_factor or (isinstance(node.op, Gather) and not position)):
                if PARTIAL in way.outputs:
                    found.append(_Use(node, LayerStyle.ROW, dim))
                elif sum(isinstance(each, Shard) for each in way.inputs[:2]) == 1:
                    found.append(_Use(node, LayerStyle.COLUMN, dim))
    return sorted(found, key=lambda use: use.product.serial)


def _layer(graph: Graph, weight: Value, use: _Use, ranks: int) -> Iterator[tuple[Value, Shard]]:
    """The shards of a weight and its biases. A result that is taken apart, as into q, k and v, is cut part by part."""

    def is_in_layer(node: Node) -> bool:
        adds_bias = isinstance(node.op, Add) and any(_stored(value) for value in node.inputs)
        return _only_moves(node) or node is use.product or adds_bias

    size, blocks, biases = weight.shape[use.dim], 1, []
    for node, position, shard, way in _followed(graph, weight, Shard(use.dim), size, is_in_layer):
        rule = node.op.sharding(node)
        if period := rule.periods.get(rule.labels_of(node)[position][shard.dim]):
            blocks = max(blocks, size // period if not size % period and not period % ranks else 1)
        if way and is_in_layer(node) and use.style is LayerStyle.COLUMN:
            operands = zip(node.inputs, way.inputs, strict=True)
            biases += [(value, each) for value, each in operands if isinstance(each, Shard) and _stored(value)]
    for value, shard in biases:
        bias = _stored(value)
        if bias and (own := shard.flat(value.shape).unflattened(bias.shape, size)):
            yield bias, replace(own, blocks=own.blocks * blocks)
    yield weight, Shard(use.dim, blocks)


def _only_moves(node: Node) -> bool:
    return isinstance(node.op, View | Transpose | Cast)


def _stored(value: Value) -> Value | None:
    """The constant or variable of which `value` is a view or a cast."""
    while isinstance(value.op, View | Cast):
        value = value.inputs[0]
    return value if isinstance(value.op, Constant | Variable) else None


def _followed(
    graph: Graph, start: Value, shard: Shard, ranks: int, passes: Callable[[Node], bool]
) -> Iterator[tuple[Node, int, Shard, Way | None]]:
    """The nodes that a shard reaches, through those that it `passes`: where and as what, and their ways to take it."""
    pending = [(start, shard)] if ranks > 1 else []
    while pending:
        value, shard = pending.pop()
        for node in dict.fromkeys(graph.readers[value]):
            position = node.inputs.index(value)
            way = node.op.sharding(node).cut(node, position, shard, ranks)
            yield node, position, shard, way
            if way and passes(node) and isinstance(result := way.outputs[0], Shard):
                pending.append((node.output, result))
