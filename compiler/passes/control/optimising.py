"""Optimises each body, and moves its constants out, so that the model stores all weights in one place."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from npulab.compiler.graph import Graph, Node, Value, origin
from npulab.compiler.ops.steered import Steered
from npulab.compiler.ops.storage import Constant
from npulab.compiler.passes.control.bodies import with_parameters
from npulab.compiler.passes.rewrite import rebuild


def optimise_bodies(graph: Graph, optimise: Callable[[Graph], Graph]) -> Graph:
    def finished(_: Node, node: Node) -> Node:
        if not isinstance(op := node.op, Steered):
            return node
        inputs = list(node.inputs if op.is_loop else node.inputs[:-1])
        bodies, feeds = [], []
        for body, feed in zip(op.bodies, op.feeds, strict=True):
            closed, constants = _without_constants(optimise(body))
            bodies.append(closed)
            feeds.append((*feed, *range(len(inputs), len(inputs) + len(constants))))
            inputs += constants
        selector = () if op.is_loop else node.inputs[-1:]
        op = replace(op, bodies=tuple(bodies), feeds=tuple(feeds))
        return Node(op, (*inputs, *selector), [value.type for value in node.outputs], after=node.after)

    return rebuild(graph, finished) if any(isinstance(node.op, Steered) for node in graph.nodes) else graph


def _without_constants(body: Graph) -> tuple[Graph, Sequence[Value]]:
    outer = {value.node: value for value in body.inputs}
    for node in body.nodes:
        if isinstance(node.op, Constant):
            with origin(node.origin):
                outer[node] = node.op()
    parameters = list(outer.values())
    return with_parameters(body, outer, parameters), parameters[len(body.inputs) :]
