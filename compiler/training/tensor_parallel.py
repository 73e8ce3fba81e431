"""Splits a model's forward and backward passes over the `tp` axis, and says who then holds each parameter."""

import math
from dataclasses import replace

from npulab.compiler.graph import Graph, Value
from npulab.compiler.graph.placements import PARTIAL, WHOLE, Placement, Shard
from npulab.compiler.ops.resharding import OwnShard
from npulab.compiler.parallel.mesh import Axis, Mesh, RankGroups
from npulab.compiler.parallel.plans import ParameterCut, Plan, shards_of
from npulab.compiler.parallel.resharding import PlacedValue
from npulab.compiler.parallel.spmd import partition
from npulab.compiler.training.gradients import Differentiated, Holding
from npulab.compiler.training.options import TrainingOptions
from npulab.simulator.errors import InputError, nearest_multiples
from npulab.simulator.program.tensors import is_float


def split_over_tp(joint: Differentiated, plan: Plan, options: TrainingOptions) -> Differentiated:
    """What one rank does of `joint`. Each gradient is cut as its parameter is, or else is whole or a partial sum."""
    mesh = options.mesh
    if mesh.tp == 1:
        return joint
    wanted = {
        name: PlacedValue(grad, plan[name].shard if name in plan else PARTIAL) for name, grad in joint.gradients.items()
    }
    sequence = (_sequence if mesh.cp == 1 else _own_sequence)(joint.graph, mesh) if options.sequence_parallel else {}
    graph, gradients = partition(joint.graph, mesh, Axis.TP, shards_of(joint.whole, plan), wanted, sequence)
    holdings = dict(joint.holdings) | {
        name: _holding(joint.holdings[name], placement, plan.get(name), mesh.along(Axis.TP))
        for name, (_, placement) in gradients.items()
    }
    return replace(joint, graph=graph, gradients={name: own for name, (own, _) in gradients.items()}, holdings=holdings)


def _sequence(graph: Graph, mesh: Mesh) -> dict[Value, Shard]:
    """The first input's shard of the sequence, if it is [batch, tokens] or [batch, tokens, features]; else of rows."""
    if not (first := next((value for value in graph.inputs if value.type.rank), None)):
        raise InputError("--sp cuts the sequence of a model's first input, and this model has none")
    ranks, is_sequence = mesh.tp, first.type.rank == (3 if is_float(first.dtype) else 2)
    if (size := first.shape[is_sequence]) % ranks:
        nearest = nearest_multiples(size, ranks)
        raise InputError(
            f"--sp cuts the {size} {'tokens' if is_sequence else 'samples'} of {first.name!r} over --tp {ranks}, "
            f"which does not divide them; try {nearest} of them, or drop --sp"
        )
    return {first: Shard(int(is_sequence))}


def _own_sequence(graph: Graph, mesh: Mesh) -> dict[Value, Shard]:
    """The shard of the part of the sequence that `cp` has left to a rank, where the rank first takes that part."""
    cut, own = next((node.op, node.output) for node in graph.nodes if isinstance(node.op, OwnShard))
    if (size := own.shape[cut.axis] // cut.blocks) % mesh.tp:
        raise InputError(
            f"--sp cuts the {size} tokens that --cp {mesh.cp} leaves to a rank over --tp {mesh.tp}, which does not "
            f"divide them; try a multiple of {math.lcm(2, mesh.tp) * mesh.cp} tokens, or drop --sp"
        )
    return {own: Shard(cut.axis, cut.blocks)}


def _holding(unsplit: Holding, gradient: Placement, cut: ParameterCut | None, tp: RankGroups) -> Holding:
    if gradient is WHOLE:
        return replace(unsplit, copies=unsplit.copies * tp.size)
    size = cut.copies if cut else tp.size
    sharers = tuple(group[first : first + size] for group in tp.groups for first in range(0, tp.size, size))
    return replace(unsplit, sharers=(*unsplit.sharers, RankGroups(tp.axis, sharers))) if size > 1 else unsplit
