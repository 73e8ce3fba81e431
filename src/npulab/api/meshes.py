"""The mesh that a call's options ask for."""

from collections.abc import Mapping
from typing import Any

from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.runtime.runtime import require_ranks
from npulab.simulator.errors import InputError

_SPLITTING = (Axis.TP, Axis.CP, Axis.PP, Axis.EP)
"""The axes that split a model. An option of an axis's name gives its size."""
_BY_HAND = ("data_parallel", "replicas")


def mesh_of(options: Mapping[str, Any], models: int = 1) -> Mesh:
    """The mesh of `ranks` devices. By default they are a runtime's, one for each of the `models`, or the fewest."""
    sizes = {str(axis): size for axis in _SPLITTING if (size := options.get(axis) or 1) > 1}
    by_hand = ["a model for each rank"] * (models > 1) + [f"{name}=" for name in _BY_HAND if options.get(name)]
    if sizes and by_hand:
        raise InputError(f"--{next(iter(sizes))} splits one model by itself, so it cannot go with {by_hand[0]}")
    if options.get("zero") and by_hand:
        raise InputError(f"--zero shards one model over its replicas, so it cannot go with {by_hand[0]}")
    present = len(runtime.chips) if (runtime := options.get("runtime")) else models if models > 1 else None
    mesh = Mesh.of(options.get("ranks") or present, **sizes)
    require_ranks(mesh.ranks)
    return mesh
