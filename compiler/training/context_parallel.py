"""Splits a model's forward and backward passes over the `cp` axis. Every rank there keeps every parameter."""

from dataclasses import replace

from npulab.compiler.graph import Value, origin
from npulab.compiler.graph.placements import PARTIAL
from npulab.compiler.graph.weights import Position
from npulab.compiler.ops.resharding import WholeAsPartial
from npulab.compiler.ops.storage import Constant
from npulab.compiler.parallel.context import ContextRules
from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.compiler.parallel.resharding import PlacedValue
from npulab.compiler.parallel.spmd import partition
from npulab.compiler.training.gradients import Differentiated
from npulab.compiler.training.options import TrainingOptions


def split_over_cp(joint: Differentiated, options: TrainingOptions) -> Differentiated:
    """What one rank does of `joint`. Each gradient is a partial sum, which is added up with those of the replicas."""
    mesh = options.mesh
    if mesh.cp == 1:
        return joint
    rules = ContextRules(mesh, options.context_kind)
    wanted = {name: PlacedValue(grad, PARTIAL) for name, grad in joint.gradients.items()}
    graph, gradients = partition(joint.graph, mesh, Axis.CP, {}, wanted, rules.sequence(joint.whole), rules)
    return replace(joint, graph=graph, gradients={name: _as_partial(grad, mesh) for name, grad in gradients.items()})


def _as_partial(gradient: PlacedValue, mesh: Mesh) -> Value:
    """Of a gradient that every rank has whole, only the first rank's counts."""
    if gradient.placement is PARTIAL:
        return gradient.value
    with origin(gradient.value.node.origin.derived("as partial")):
        return WholeAsPartial()(gradient.value, Constant(Position(mesh.stride(Axis.CP), mesh.cp).weight)())
