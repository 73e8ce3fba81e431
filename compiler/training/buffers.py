"""Buffers: variables to which the forward pass itself gives new values, as a batch norm does its running mean."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from npulab.compiler.graph import Graph, Node, Origin, Value, origin
from npulab.compiler.ops.collectives import DATA_PARALLEL, Broadcast
from npulab.compiler.ops.movement import Concat, Split
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.storage import Input, Variable
from npulab.compiler.ops.training import Assign
from npulab.compiler.ops.views import reshape
from npulab.compiler.passes.rewrite import ancestors, rebuild
from npulab.compiler.training.gradients import variables_in
from npulab.compiler.training.precision import BUFFERS_NODE, standing_for
from npulab.simulator.program.tasks import Group


def kept_wide(graph: Graph) -> Graph:
    """Marks the way from each buffer to its next value for precision modes, which would round its small steps away."""
    updates = _updates(graph)
    on_the_way = _descendants(graph, {node.inputs[0] for node in updates})
    on_the_way &= set(ancestors(node.inputs[1] for node in updates))
    return standing_for(BUFFERS_NODE, on_the_way, graph)


def differing_buffers(graph: Graph) -> list[str]:
    """The names of the buffers whose next values depend on a rank's own inputs or draws."""
    own = {value for node in graph.nodes if isinstance(node.op, Input | Random) for value in node.outputs}
    differing = _descendants(graph, own)
    buffers = (node.inputs[0].op for node in _updates(graph) if node in differing)
    return list(dict.fromkeys(buffer.name for buffer in buffers if isinstance(buffer, Variable)))


def with_broadcast_buffers(graph: Graph, names: Sequence[str], groups: tuple[Group, ...]) -> Graph:
    """As under DistributedDataParallel, each step starts from the buffers of its group's first rank."""
    if len(groups[0]) == 1 or not names:
        return graph
    variables = variables_in(graph)
    by_dtype: defaultdict[np.dtype[np.generic], list[Value]] = defaultdict(list)
    for buffer in filter(None, map(variables.get, names)):
        by_dtype[buffer.dtype].append(buffer)
    agreed: dict[Node, Node] = {}
    for dtype, alike in by_dtype.items():
        with origin(Origin(f"{dtype.name} buffers")):
            agreed |= zip((buffer.node for buffer in alike), _broadcast(alike, groups), strict=True)
    return rebuild(graph, lambda node, copy: agreed.get(node, copy))


def _broadcast(buffers: Sequence[Value], groups: tuple[Group, ...]) -> list[Node]:
    """In one transfer, since each costs a fixed latency."""
    variables = [buffer.node.with_inputs((), ()).output for buffer in buffers]
    sizes = tuple(math.prod(variable.shape) for variable in variables)
    joined = Broadcast(groups, mesh_axis=DATA_PARALLEL)(
        Concat(0)(*(reshape(variable, (-1,)) for variable in variables))
    )
    parts = Split(axis=0, split=sizes).node(joined).outputs
    return [Assign().node(each, reshape(part, each.shape)) for each, part in zip(variables, parts, strict=True)]


def _updates(graph: Graph) -> list[Node]:
    return [node for node in graph.effects if isinstance(node.op, Assign) and isinstance(node.inputs[0].op, Variable)]


def _descendants(graph: Graph, values: set[Value]) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        if any(value in values or value.node in found for value in node.inputs):
            found.add(node)
    return found
