"""The one driver behind all rewrites: it owns traversal, names, control edges and the check that types are kept."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from npulab.compiler.graph import Graph, Node, Origin, Value, origin

Rule: TypeAlias = Callable[[Value], Value | None]
"""Gives a value that equals its argument and is simpler, or None."""


def rebuild(graph: Graph, replace: Callable[[Node, Node], Node | Sequence[Value]]) -> Graph:
    """Copy `graph` node by node. `replace` gets each node and its copy, and returns what stands for it."""
    values: dict[Value, Value] = {}
    # What a control edge from each node must now follow. A node that is gone hands on its own control inputs.
    stand_ins: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        after = dict.fromkeys(stand_in for earlier in node.after for stand_in in stand_ins[earlier])
        copy = node.with_inputs([values[value] for value in node.inputs], list(after))
        with origin(node.origin):
            result = replace(node, copy)
        outputs = result.outputs if isinstance(result, Node) else result
        for old, new in zip(node.outputs, outputs, strict=True):
            assert old.type == new.type, f"a rewrite of {node} turned {old.type} into {new.type}"
            values[old] = new
        stand_ins[node] = (result,) if isinstance(result, Node) else (*(value.node for value in outputs), *after)
    return Graph(
        inputs=tuple(values[value] for value in graph.inputs),
        outputs={name: values[value] for name, value in graph.outputs.items()},
        effects=tuple(stand_in for node in graph.effects for stand_in in stand_ins[node]),
        name=graph.name,
    )


def rewrite(*rules: Rule) -> Callable[[Graph], Graph]:
    """A pass that applies `rules` until none matches. Inputs settle before their readers, so one sweep does it."""

    def settle(value: Value) -> Value:
        named = value.node.origin
        with origin(Origin(named.name, (value.name,), named.nodes)):
            while simpler := next(filter(None, (rule(value) for rule in rules)), None):
                value = simpler
        return value

    def replace(_: Node, copy: Node) -> Node | Sequence[Value]:
        # A node under a control edge stays, so that the order that it passes on to its readers is not lost.
        settled = copy.outputs if copy.after else tuple(map(settle, copy.outputs))
        return copy if settled == copy.outputs else settled

    return lambda graph: rebuild(graph, replace)
