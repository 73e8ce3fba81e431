"""The trained weights, whole and under the source's names, however the ranks hold them."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from npulab.compiler.graph import Graph
from npulab.compiler.ops.buckets import join_shards
from npulab.compiler.ops.storage import GradientBuffer
from npulab.compiler.parallel.experts import expert_plan
from npulab.compiler.parallel.mesh import Axis, Mesh, RankGroups
from npulab.compiler.parallel.plans import Plan
from npulab.compiler.training.gradients import variables_in
from npulab.compiler.training.micro_batches import latest_values
from npulab.compiler.training.step import Step
from npulab.compiler.training.trainable import Trainable
from npulab.runtime.runtime import Runtime
from npulab.simulator.program.tensors import Array


def outdate_other_stages(steps: Sequence[Step], mesh: Mesh, runtime: Runtime) -> None:
    """Keep later models on the runtime from taking a stage's old values of what another stage has changed."""
    changed = {step: _changed_variables(step.graph) for step in dict.fromkeys(steps)}
    for group in mesh.along(Axis.PP).groups:
        holders = {name: rank for rank in group for name in changed[steps[rank]]}
        for rank in group:
            for name in holders.keys() - changed[steps[rank]]:
                runtime.variables(rank).outdate(name, holders[name])


def _changed_variables(step: Graph) -> set[str]:
    """A gradient's buffer does not count, since each step starts it afresh."""
    latest, lasting = latest_values(step), variables_in(step).items()
    return {name for name, first in lasting if latest[name] is not first and not isinstance(first.op, GradientBuffer)}


def unsharded_variables(steps: Sequence[Step], runtime: Runtime) -> list[Mapping[str, Array]]:
    """Each rank's variables, with the shards of ZeRO's third stage joined. Replicas share the joined array."""
    whole: list[dict[str, Array]] = [{} for _ in steps]
    for step in dict.fromkeys(steps):
        for name, (replicas, shape) in step.shards.items():
            for group in (group for group in replicas.groups if steps[group[0]] is step):
                values = join_shards(np.stack([runtime.variables(rank)[name] for rank in group]), shape)
                for rank in group:
                    whole[rank][name] = values
    return [ChainMap(own, cast(dict[str, Array], runtime.variables(rank))) for rank, own in enumerate(whole)]


def rank_weights(
    models: Sequence[Trainable], mesh: Mesh, variables: Sequence[Mapping[str, Array]]
) -> list[dict[str, Array]]:
    """Each rank's weights. Of one that is cut over `tp` or `ep`, it has the whole that its group's shards make."""
    variables = _joined(variables, models[0].plan, mesh.along(Axis.TP))
    variables = _joined(variables, expert_plan(models[0].graph), mesh.along(Axis.EP))
    return list(map(_by_source_name, models, variables))


def _joined(variables: Sequence[Mapping[str, Array]], plan: Plan, ranks: RankGroups) -> Sequence[Mapping[str, Array]]:
    found = list(variables)
    for group in ranks.groups if ranks.size > 1 else ():
        held = [variables[rank] for rank in group]
        joined = {name: cut.joined([own[name] for own in held]) for name, cut in plan.items() if name in held[0]}
        for rank in group:
            found[rank] = ChainMap(joined, cast(dict[str, Array], variables[rank]))
    return found


def _by_source_name(model: Trainable, own: Mapping[str, Array]) -> dict[str, Array]:
    wanted = dict.fromkeys([*model.weights.values(), *(stack for stack, _ in model.rows.values())])
    values = {name: own[name] for name in wanted if name in own}
    whole = {name: values[variable] for name, variable in model.weights.items() if variable in values}
    return whole | {name: values[stack][row] for name, (stack, row) in model.rows.items() if stack in values}
