"""A run's inputs: checked against the model, or made up."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from npulab.compiler.frontend.pytorch import is_tensor
from npulab.compiler.frontend.signature import require_known_names
from npulab.compiler.model.record import Port
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.tensors import Array, TensorType, is_float, is_numeric


def as_arrays(inputs: Mapping[str, Any], untouched: Collection[str] = ()) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map each input's name to an array, got a {type(inputs).__name__}")
    return {name: values if name in untouched else _as_array(name, values) for name, values in inputs.items()}


def _as_array(name: str, values: Any) -> Array:
    if is_tensor(values):
        from npulab.compiler.frontend.pytorch.tensors import to_array

        return to_array(values)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None


def bind(ports: Sequence[Port], given: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays for `ports`, each of its port's type."""
    require_known_names(given, [port.name for port in ports])
    if missing := [f"{port.name!r} ({port.operand.type})" for port in ports if port.name not in given]:
        raise InputError(f"no values were given for {some(missing)}; give every input, or none to have them made up")
    return {port.name: _converted(port.name, given[port.name], port.operand.type) for port in ports}


def _converted(name: str, array: Array, type: TensorType) -> Array:
    """The array as `type`. Its dtype may differ only if no value changes, and no integer becomes a float or back."""
    if array.shape != type.shape:
        raise InputError(f"input {name!r} has shape {list(array.shape)}, but the model was compiled for {type}")
    if array.dtype == type.dtype:
        return array
    if not is_numeric(array.dtype):
        raise InputError(f"input {name!r} holds {array.dtype.name} and not numbers; the model takes {type}")
    if is_float(array.dtype) == is_float(type.dtype) and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            converted = array.astype(type.dtype)
        if ((converted == array) | (array != array)).all():
            return converted
    raise InputError(
        f"input {name!r} has dtype {array.dtype.name}, but the model takes {type.dtype.name}; "
        f"convert it with .astype({type.dtype.name!r}) if that is what you mean"
    )


def made_up(ports: Sequence[Port], seed: int, shards: int = 1) -> dict[str, Array]:
    """Random inputs for `shards` ranks: floats in [0, 1), valid indices, masks of ones, and other integers 0 or 1."""
    inputs = {}
    for port in ports:
        type = port.operand.type
        if type.rank:
            type = type.with_shape([type.shape[0] * shards, *type.shape[1:]])
        rng = np.random.default_rng([seed, zlib.crc32(port.name.encode())])
        if is_float(type.dtype):
            values = rng.random(type.shape, np.float32).astype(type.dtype, copy=False)
            values[values == 1] = 0  # a narrow float may round up
        elif port.index_limit is None and "mask" in port.name.lower():
            values = np.ones(type.shape, type.dtype)
        else:
            values = rng.integers(port.index_limit or 2, size=type.shape).astype(type.dtype, copy=False)
        inputs[port.name] = values
    return inputs
