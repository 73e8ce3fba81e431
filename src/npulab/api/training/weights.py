"""The trained weights, whole and under the source's names, however the ranks hold them."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from npulab.compiler.ops.buckets import join_shards
from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.compiler.training.step import Step
from npulab.compiler.training.trainable import Trainable
from npulab.runtime.runtime import Runtime
from npulab.simulator.program.tensors import Array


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
    """Each rank's weights. Of one that is cut over `tp`, it has the whole that its group's shards make."""
    found: list[dict[str, Array]] = []
    for group in mesh.along(Axis.TP).groups:
        model, held = models[group[0]], [variables[rank] for rank in group]
        cuts = {name: cut for name, cut in model.plan.items() if name in held[0] and mesh.tp > 1}
        joined = {name: cut.joined([own[name] for own in held]) for name, cut in cuts.items()}
        found += [_by_source_name(model, joined, own) for own in held]
    return found


def _by_source_name(model: Trainable, joined: Mapping[str, Array], own: Mapping[str, Array]) -> dict[str, Array]:
    wanted = dict.fromkeys([*model.weights.values(), *(stack for stack, _ in model.rows.values())])
    values = {name: joined[name] if name in joined else own[name] for name in wanted if name in own}
    whole = {name: values[variable] for name, variable in model.weights.items() if variable in values}
    return whole | {name: values[stack][row] for name, (stack, row) in model.rows.items() if stack in values}
