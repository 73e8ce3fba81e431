"""A run's inputs: read from a file, checked against the model, or made up."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from npulab.compiler.frontend.signature import require_known_names
from npulab.compiler.model import Port
from npulab.simulator.errors import InputError, some
from npulab.simulator.tensors import Array, TensorType, is_float, is_numeric


def read_inputs(path: str | PathLike[str]) -> dict[str, Array]:
    try:
        archive = np.load(path, allow_pickle=False)
        if isinstance(archive, np.lib.npyio.NpzFile):
            with archive:
                return {name: np.asarray(archive[name]) for name in archive.files}
    except FileNotFoundError:
        raise InputError(f"the inputs file {path} does not exist") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        pass
    raise InputError(f"{path} is not an .npz file of numeric arrays; write one with numpy.savez(path, name=array, ...)")


def as_arrays(inputs: Mapping[str, Any]) -> dict[str, Array]:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map each input's name to an array, got a {type(inputs).__name__}")
    return {name: np.asarray(values) for name, values in inputs.items()}


def bind(ports: Sequence[Port], given: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays for `ports`, each of its port's type."""
    require_known_names(given, [port.name for port in ports])
    if missing := [f"{port.name!r} ({port.operand.type})" for port in ports if port.name not in given]:
        raise InputError(f"no values were given for {some(missing)}; give every input, or none to have them made up")
    return {port.name: _converted(port.name, given[port.name], port.operand.type) for port in ports}


def _converted(name: str, array: Array, type: TensorType) -> Array:
    """Another dtype is accepted only if no value changes, and if no integer turns into a float or back."""
    if array.shape != type.shape:
        raise InputError(f"input {name!r} has shape {list(array.shape)}, but the model was compiled for {type}")
    if array.dtype == type.dtype:
        return array
    if is_numeric(array.dtype) and is_float(array.dtype) == is_float(type.dtype) and array.dtype.kind != "c":
        with np.errstate(all="ignore"):
            converted = array.astype(type.dtype)
        if ((converted == array) | (array != array)).all():
            return converted
    raise InputError(
        f"input {name!r} has dtype {array.dtype.name}, but the model takes {type.dtype.name}; "
        f"convert it with .astype({type.dtype.name!r}) if that is what you mean"
    )


def made_up(ports: Sequence[Port], seed: int, shards: int = 1) -> dict[str, Array]:
    """Floats in [0, 1), indices within their tables, masks of ones, and other integers 0 or 1, for `shards` ranks."""
    inputs = {}
    for port in ports:
        type = port.operand.type
        type = type.with_shape([type.shape[0] * shards, *type.shape[1:]]) if type.rank else type
        rng = np.random.default_rng([seed, zlib.crc32(port.name.encode())])
        if is_float(type.dtype):
            values: Any = rng.random(type.shape, np.float32)
        elif port.index_limit is None and "mask" in port.name.lower():
            values = np.ones(type.shape)
        else:
            values = rng.integers(port.index_limit or 2, size=type.shape)
        inputs[port.name] = np.asarray(values).astype(type.dtype)
    return inputs


def shard(batch: Mapping[str, Array], index: int, shards: int) -> dict[str, Array]:
    """One rank's part of the global batch, along axis 0. Every rank gets the scalars."""
    for name, array in batch.items():
        if array.ndim and len(array) % shards:
            raise InputError(f"{name!r} has a batch of {len(array)}, which does not split evenly over {shards} ranks")
    return {name: np.split(array, shards)[index] if array.ndim else array for name, array in batch.items()}
