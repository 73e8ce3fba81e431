"""Finds the leg in which each node of a stage's graph runs."""

from collections.abc import Mapping
from typing import TypeAlias

from npulab.compiler.graph import Graph, Node
from npulab.compiler.ops.collectives import PointToPoint
from npulab.compiler.ops.storage import Source
from npulab.compiler.parallel.schedules import PipelineSchedule
from npulab.compiler.passes.rewrite import ancestors
from npulab.simulator.program.scope import Leg, Phase

Legs: TypeAlias = Mapping[Node, tuple[int, Leg]]
"""Each node's chunk and leg."""


def find_legs(graph: Graph, schedule: PipelineSchedule, stage: int) -> Legs:
    """`graph` is that of one micro-batch, with its backward pass. Each leg is one that the stage has turns for."""
    turns = {(turn.chunk, turn.leg) for turn in schedule.turns(stage)}
    chunks, backward = _chunks(graph, stage), backward_nodes(graph)
    transfers = [node for node in graph.nodes if isinstance(node.op, PointToPoint)]
    awaited = {*transfers, *ancestors(value for node in transfers for value in node.inputs)}

    def leg_of(node: Node) -> Leg:
        if node in backward and node not in awaited and (chunks[node], Leg.WEIGHTS) in turns:
            return Leg.WEIGHTS
        if (chunks[node], Leg.BOTH) in turns:
            return Leg.BOTH
        return Leg.BACKWARD if node in backward else Leg.FORWARD

    return {node: (chunks[node], leg_of(node)) for node in graph.nodes}


def _chunks(graph: Graph, stage: int) -> dict[Node, int]:
    """A node that was added since the cut goes with its first reader, or else with what it reads."""
    chunks: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        readers = (reader for value in node.outputs for reader in graph.readers[value] if reader in chunks)
        if (own := node.origin.scope.chunk) is not None:
            chunks[node] = own
        elif first := min(readers, key=lambda reader: reader.serial, default=None):
            chunks[node] = chunks[first]
    for node in (node for node in graph.nodes if node not in chunks):
        latest = max((value.node for value in node.inputs), key=lambda earlier: earlier.serial, default=None)
        chunks[node] = chunks[latest] if latest else stage
    return chunks


def backward_nodes(graph: Graph) -> set[Node]:
    """The backward pass, with its recomputation and all that follows from them."""
    found: set[Node] = set()
    for node in graph.nodes:
        follows = any(value.node in found and not isinstance(value.op, Source) for value in node.inputs)
        if follows or node.phase is not Phase.FORWARD:
            found.add(node)
    return found
