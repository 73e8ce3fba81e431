"""Nodes that compute the same from the same become one."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from npulab.compiler.graph import Graph, Node, Value, origin
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.storage import Constant, Source, Transfer
from npulab.compiler.passes.fusion.matching import small_constant
from npulab.compiler.passes.precision.keeping import DtypePolicy
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.tensors import is_float
from npulab.simulator.work import OpClass


def merge_subexpressions(graph: Graph, policy: DtypePolicy) -> tuple[Graph, int]:
    original = _originals(graph, policy)
    if not original:
        return graph, 0
    repeats: defaultdict[Node, list[Node]] = defaultdict(list)
    for repeat, node in original.items():
        repeats[node].append(repeat)
    merged: dict[Node, Node] = {}

    def merge(node: Node, copy: Node) -> Node:
        if node in repeats:
            users = dict.fromkeys(name for each in (node, *repeats[node]) for name in each.origin.nodes)
            with origin(replace(node.origin, nodes=tuple(users))):
                merged[node] = Node(node.op, copy.inputs, [value.type for value in node.outputs], node.absent)
        return merged.get(original.get(node, node), copy)

    return rebuild(graph, merge), len(original)


def _originals(graph: Graph, policy: DtypePolicy) -> dict[Node, Node]:
    """For each node that repeats an earlier one, that one."""
    identity: dict[Value, Hashable] = {}
    first: dict[Hashable, Node] = {}
    original: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node.op, Constant) and not node.after:
            identity[node.output] = _contents(node.output)
        elif _is_pure(node) and not policy.keeps(node):
            key = node.op.routine(node.absent), tuple(identity.get(value, value) for value in node.inputs)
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


def _is_pure(node: Node) -> bool:
    """Nothing is known of an op in the class OTHER: it may draw random numbers."""
    op = node.op
    if isinstance(op, Source | Transfer | Random) or op.op_class is OpClass.OTHER:
        return False
    return not (node.after or op.has_effect or op.overwrites(node) or op.subgraphs)
