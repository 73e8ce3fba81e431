"""Outputs that are not one numeric tensor, as plain arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npulab.simulator.program.tensors import Array


def flattened(outputs: Mapping[Any, Any], prefix: str = "") -> dict[str, Array]:
    """The outputs as arrays: `NAME/KEY` for an item of a sequence or map, Unicode for strings, and none for None."""
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = dict(enumerate(value)) if isinstance(value, list) else value
            for key, array in flattened(items, f"{prefix}{name}/").items():
                while key in arrays or key in outputs:  # another output has that very name
                    key += "'"
                arrays[key] = array
        elif value is not None:
            array = np.asarray(value)
            arrays[f"{prefix}{name}"] = array.astype(str) if array.dtype == object else array
    return arrays
