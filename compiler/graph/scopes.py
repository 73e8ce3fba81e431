"""Reads a node's scope from the path that its framework gives it. Front ends do so once, and passes carry it on."""

import re
from functools import lru_cache
from itertools import pairwise

from npulab.simulator.program.scope import Scope

_LAYER = re.compile(r"(?:^|\.)(?:(?:layer|block)_)?([0-9]{1,9})(?:\.|$)")


@lru_cache(4096)
def module_scope(module: str) -> Scope:
    """The scope of a path such as `encoder.layer.3.output`. Its layer is its index in the first list on the way."""
    layer = _LAYER.search(module)
    return Scope(module, int(layer[1]) if layer else None)


def layer_path(scope: Scope) -> str:
    """The path of a scope's layer, such as `encoder.layer.3`, or nothing. It tells apart the layers of two stacks."""
    layer = _LAYER.search(scope.module)
    return scope.module[: layer.end(1)] if layer else ""


def node_scope(name: str) -> Scope:
    """The scope of a node called `/encoder/layer.3/output/Add` by PyTorch, or `encoder/layer_3/Add` by TensorFlow."""
    parts = list(filter(None, name.split("/")[:-1]))
    # PyTorch's older exporter names a member of a `Sequential` again by its parent, as in `/layer1/layer1.0/Conv`.
    kept = (part for part, inner in pairwise([*parts, ""]) if not inner.startswith(f"{part}."))
    return module_scope(".".join(kept))


def parameter_scope(name: str) -> Scope:
    """The scope of the module that holds a parameter."""
    return node_scope(name) if "/" in name else module_scope(name.rpartition(".")[0])
