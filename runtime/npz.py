"""`.npz` files, under any names that tensors can have."""

import json
import zipfile
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np

from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, is_float
from npulab.simulator.reading import reading

_NAMES = "names.json"
"""A member that gives the true names of those arrays whose names no zip file can hold."""
_LONGEST_NAME = 4096


def read_inputs(path: str | PathLike[str]) -> dict[str, Array]:
    how_to = "write one with numpy.savez(path, name=array, ...)"
    try:
        with reading(path).open("rb") as file:
            return read_arrays(file)
    except FileNotFoundError:
        raise InputError(f"the inputs file {path} does not exist; {how_to}") from None
    except (IsADirectoryError, ValueError):
        raise InputError(f"{path} is not an .npz file of numeric arrays; {how_to}") from None


def read_arrays(file: IO[bytes]) -> dict[str, Array]:
    """Read an archive, or raise ValueError. `numpy.load` would give the array `y` for `y.npy`, if there are both."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
            true_names = json.loads(archive.read(_NAMES)) if _NAMES in members else {}
            return {
                true_names.get(member, member.removesuffix(".npy")): np.lib.format.read_array(archive.open(member))
                for member in members
                if member != _NAMES
            }
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each fail in their own ways
        raise ValueError(error) from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an archive, even under names that `numpy.savez` refuses. Dtypes that NumPy lacks are widened, exactly."""
    members = {_member(name, number, arrays): name for number, name in enumerate(arrays)}
    with zipfile.ZipFile(path, "w") as archive:
        for member, name in members.items():
            with archive.open(member, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _native(arrays[name]), allow_pickle=False)
        if renamed := {member: name for member, name in members.items() if member.removesuffix(".npy") != name}:
            archive.writestr(zipfile.ZipInfo(_NAMES), json.dumps(renamed))


def _member(name: str, number: int, names: Collection[str]) -> str:
    """An array's name in the archive: one under which `numpy.load` finds it, if there is any."""
    is_shadowing = f"{name}.npy" in names
    can_be_held = len(name) <= _LONGEST_NAME and not any(each == "\0" or "\ud800" <= each <= "\udfff" for each in name)
    if can_be_held and not is_shadowing:
        return f"{name}.npy"
    if can_be_held and name not in ("", _NAMES) and not name.endswith(".npy"):
        return name
    stand_in = f"array {number}"
    while stand_in in names or f"{stand_in}.npy" in names:
        stand_in += "'"
    return f"{stand_in}.npy"


def _native(array: Array) -> Array:
    if array.dtype.isbuiltin != 2:  # NumPy's mark of a dtype that another library adds
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)
