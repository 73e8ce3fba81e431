"""Nodes that compute the same from the same become one, and a cast there and back becomes its operand."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.storage import Constant
from npulab.compiler.passes.fusion.matching import small_constant
from npulab.compiler.passes.precision.keeping import DtypePolicy
from npulab.compiler.passes.rewrite import is_pure, rebuild, rewrite
from npulab.simulator.program.tensors import is_float


def merge_subexpressions(graph: Graph, policy: DtypePolicy) -> tuple[Graph, int]:
    if round_trips := sum(bool(_before_round_trip(value)) for node in graph.nodes for value in node.outputs):
        graph = rewrite(_before_round_trip)(graph)
    original = _originals(graph, policy)
    if not original:
        return graph, round_trips
    repeats: defaultdict[Node, list[Node]] = defaultdict(list)
    for repeat, node in original.items():
        repeats[node].append(repeat)
    merged: dict[Node, Node] = {}

    def merge(node: Node, copy: Node) -> Node:
        if node in repeats:
            users = dict.fromkeys(name for each in (node, *repeats[node]) for name in each.origin.nodes)
            merged[node] = copy.with_origin(replace(node.origin, nodes=tuple(users)))
        return merged.get(original.get(node, node), copy)

    return rebuild(graph, merge), round_trips + len(original)


def _before_round_trip(value: Value) -> Value | None:
    """A cast to a type that holds every value, and back, changes no bit."""
    match value:
        case Value(Cast(), [Value(Cast(), [x]) as wide]) if x.dtype == value.dtype and not wide.node.after:
            return x if _holds_all(wide.dtype, x.dtype) else None
    return None


def _holds_all(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """NumPy takes float64 to hold every int64. A cast to an 8-bit float may saturate an infinity."""
    is_special = narrow.itemsize == 1 and narrow.kind not in "biu"
    return wide.itemsize > narrow.itemsize and not is_special and np.can_cast(narrow, wide)


def _originals(graph: Graph, policy: DtypePolicy) -> dict[Node, Node]:
    """The earlier node of its phase that each node repeats."""
    identity: dict[Value, Hashable] = {}
    first: dict[Hashable, Node] = {}
    original: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Constant) and not node.after:
            identity[node.output] = _contents(node.output)
        elif is_pure(node) and not policy.keeps(node):
            operands = tuple(identity.get(value, value) for value in node.inputs)
            key = node.op.routine(node.absent), operands, policy.is_exact(node), node.stretch
            if first.setdefault(key, node) is not node:
                original[node] = first[key]
                identity.update(zip(node.outputs, first[key].outputs, strict=True))
    return original


def _contents(constant: Value) -> Hashable:
    """Exporters repeat scalars and indices at each use. Two parameters are different even if their values are equal."""
    is_parameter = is_float(constant.dtype) and constant.type.rank
    if is_parameter or (array := small_constant(constant)) is None:
        return constant.weight
    return constant.type, array.tobytes()
