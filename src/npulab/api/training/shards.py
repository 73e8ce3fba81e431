"""The variables that training leaves on each rank, with the shards of ZeRO's third stage joined."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from npulab.compiler.ops.buckets import joined
from npulab.compiler.training.step import Step
from npulab.runtime.runtime import Runtime
from npulab.simulator.program.tensors import Array


def unsharded_variables(steps: Sequence[Step], runtime: Runtime) -> list[Mapping[str, Array]]:
    """Each rank's variables. The replicas of a joined one share its array."""
    whole: list[dict[str, Array]] = [{} for _ in steps]
    for step in dict.fromkeys(steps):
        for name, (replicas, shape) in step.shards.items():
            for group in (group for group in replicas.groups if steps[group[0]] is step):
                values = joined(np.stack([runtime.variables(rank)[name] for rank in group]), shape)
                for rank in group:
                    whole[rank][name] = values
    return [ChainMap(own, cast(dict[str, Array], runtime.variables(rank))) for rank, own in enumerate(whole)]
