"""Finds the two sides that lie between Switches and Merges, and makes an If of them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from npulab.compiler.graph import Graph, Node, Origin, ShapeError, Value, origin
from npulab.compiler.graph.disjoint import DisjointSets
from npulab.compiler.graph.order import topological_order
from npulab.compiler.ops.control import If, Merge, Switch
from npulab.compiler.ops.storage import Constant, constant, named_input


class SwitchSide(NamedTuple):
    predicate: Value
    holds: bool


Path: TypeAlias = tuple[SwitchSide, ...]
"""The sides that a node lies on, from the outermost."""


def switches_to_ifs(graph: Graph) -> Graph:
    """Turn the graph's switches and merges into `If` nodes, from the innermost out."""
    while any(isinstance(node.op, Switch | Merge) for node in graph.nodes):
        graph = _with_ifs(graph, _innermost(graph, paths := _paths(graph)), paths)
    return graph


def _paths(graph: Graph) -> dict[Node | Value, Path]:
    """A Merge counts as on the path of its first input, and its results as outside."""
    paths: dict[Node | Value, Path] = {}
    for node in graph.nodes:
        if isinstance(node.op, Merge):
            first, second = (paths[value] for value in node.inputs)
            if not first or second != (*first[:-1], SwitchSide(first[-1].predicate, not first[-1].holds)):
                raise ShapeError(f"the inputs of {node.name!r} (Merge) must come from the two sides of a Switch")
            paths[node] = first
            paths.update(dict.fromkeys(node.outputs, first[:-1]))
            continue
        found = [paths[earlier] for earlier in (*node.inputs, *(_passed_on(other) for other in node.after))]
        paths[node] = path = max(found, key=len, default=())
        if any(path[: len(other)] != other for other in found):
            raise ShapeError(f"{node.name!r} reads from sides of Switches that need not run together; Merge them first")
        for value in node.outputs:
            is_gate = isinstance(node.op, Switch)
            paths[value] = (*path, SwitchSide(node.inputs[1], bool(value.index))) if is_gate else path
    if gated := next((name for name, value in graph.outputs.items() if paths[value]), None):
        raise ShapeError(f"the output {gated!r} lies on one side of a Switch, so it may have no value; Merge it")
    return paths


def _passed_on(node: Node) -> Node | Value:
    return node.output if isinstance(node.op, Merge) else node


def _innermost(graph: Graph, paths: Mapping[Node | Value, Path]) -> list[list[Node]]:
    """The deepest nodes, in groups that read each other or meet at a Merge."""
    depth = max(map(len, paths.values()))
    deepest = [node for node in graph.nodes if len(paths[node]) == depth]
    sets, groups = DisjointSets[Node](), defaultdict(list)
    for node in deepest:
        earlier = (*(value.node for value in node.inputs), *node.after)
        sets.join(node, (other for other in earlier if len(paths[other]) == depth and not isinstance(other.op, Merge)))
    for node in deepest:
        groups[sets.find(node)].append(node)
    return [sorted(members, key=lambda node: node.serial) for members in groups.values()]


def _with_ifs(graph: Graph, groups: Sequence[Sequence[Node]], paths: Mapping[Node | Value, Path]) -> Graph:
    grouped = {node for members in groups for node in members}
    depth = max(map(len, paths.values()))
    gates = {node for node in graph.nodes if isinstance(node.op, Switch) and len(paths[node.output]) == depth}
    units = sorted([*groups, *([node] for node in graph.nodes if node not in grouped)], key=lambda unit: unit[0].serial)
    unit_of = {node: index for index, unit in enumerate(units) for node in unit}
    needs = [{unit_of[other] for other in _earlier(unit)} - {index} for index, unit in enumerate(units)]
    if len(order := topological_order(needs)) < len(units):
        raise ShapeError("the sides of two Switches each need what the other merges")
    effect_nodes = set(graph.effects)
    values: dict[Value, Value] = {}
    made: defaultdict[Node, Sequence[Node]] = defaultdict(tuple)
    for unit in (units[index] for index in order):
        after = list(dict.fromkeys(end for node in unit for other in node.after for end in made[other]))
        if unit[0] in grouped:
            after += [end for other in _earlier(unit) if other in gates for end in made[other]]
            copy, outputs = _as_if(unit, paths, values, effect_nodes, after)
            values.update(zip(outputs, copy.outputs, strict=True))
            made.update(dict.fromkeys(unit, (copy,)))
        elif (node := unit[0]) in gates:
            values.update(dict.fromkeys(node.outputs, values[node.inputs[0]]))
            made[node] = after
        else:
            copy = node.with_inputs([values[value] for value in node.inputs], after)
            values.update(zip(node.outputs, copy.outputs, strict=True))
            made[node] = (copy,)
    outputs_by_name = {name: values[value] for name, value in graph.outputs.items()}
    effects = dict.fromkeys(end for node in graph.effects for end in made[node])
    return Graph(tuple(values[value] for value in graph.inputs), outputs_by_name, tuple(effects), graph.name)


def _earlier(nodes: Iterable[Node]) -> list[Node]:
    return [other for node in nodes for other in (*(value.node for value in node.inputs), *node.after)]


def _as_if(
    members: Sequence[Node],
    paths: Mapping[Node | Value, Path],
    values: Mapping[Value, Value],
    effects: Collection[Node],
    after: Sequence[Node],
) -> tuple[Node, Sequence[Value]]:
    """The If, and the Merges' outputs that it gives."""
    merges, inside = [node for node in members if isinstance(node.op, Merge)], set(members)
    read = dict.fromkeys(value for node in members for value in node.inputs if value.node not in inside)
    passed = list(dict.fromkeys(values[value] for value in read if not isinstance(values[value].op, Constant)))
    results = [value for node in merges for value in node.outputs]

    def branch(holds: bool) -> Graph:
        inputs = {value: named_input(value.name, value.type) for value in passed}
        own = {value: inputs.get(values[value], values[value]) for value in read}
        copies: dict[Node, Node] = {}
        for node in members:
            if isinstance(node.op, Merge):
                index = next(at for at, value in enumerate(node.inputs) if paths[value][-1].holds == holds)
                own.update(zip(node.outputs, (own[node.inputs[index]], constant(index, np.int32)), strict=True))
            elif paths[node][-1].holds == holds:
                earlier = [copies[other] for other in node.after if other in copies]
                copies[node] = node.with_inputs([own[value] for value in node.inputs], earlier)
                own.update(zip(node.outputs, copies[node].outputs, strict=True))
        outputs = {str(at): own[value] for at, value in enumerate(results)}
        return Graph(tuple(inputs.values()), outputs, tuple(copies[node] for node in copies if node in effects))

    leader = (merges or members)[0]
    users = tuple(name for node in merges for name in node.origin.nodes)
    with origin(Origin(leader.name, tuple(value.name for value in results), users, scope=leader.origin.scope)):
        predicate = values[paths[leader][-1].predicate]
        return If(branch(True), branch(False)).node(predicate, *passed, after=after), results
