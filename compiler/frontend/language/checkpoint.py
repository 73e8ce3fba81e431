"""A checkpoint's safetensors files, as lazy ranges. Only their headers are read."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from npulab.compiler.frontend.language.config import read_json
from npulab.compiler.frontend.onnx.files import LFS_POINTER
from npulab.compiler.graph.weights import Expression, FileRange, Weight
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.precision import PrecisionCast, rounded_weight
from npulab.compiler.ops.storage import Constant
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, Shape, TensorType, dtype_named
from npulab.simulator.reading import reading

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EVERY_EXPERT = "*"
"""Stands for an expert's number, in the name under which all experts' matrices are stacked."""
_FLOATS = ("F16", "BF16", "F32", "F64")
_LENGTH_BYTES = 8


def read_tensors(find: Callable[[str], Path | None]) -> dict[str, Weight]:
    """The floating-point tensors of a checkpoint, sharded or not. `find` gives one of its files, if it has it."""
    if whole := find(WEIGHTS):
        return _tensors_in(whole)
    if not (index := find(INDEX)):
        return {}
    if not isinstance(shards := read_json(index).get("weight_map"), dict):
        raise InputError(f"{index} has no weight_map")
    tensors: dict[str, Weight] = {}
    for name in sorted(set(map(str, shards.values()))):
        if Path(name).name != name or not (shard := find(name)):
            raise InputError(f"{index} lists the shard {name!r}, which is not beside it")
        tensors |= _tensors_in(shard)
    return tensors


def holds_tensors(folder: Path) -> bool:
    """Whether a folder has safetensors files. A download of its JSON files has none, and a clone may have pointers."""
    return any(file.is_file() and not _is_lfs_pointer(file) for file in folder.glob("*.safetensors"))


def _is_lfs_pointer(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(len(LFS_POINTER)) == LFS_POINTER
    return False


def _tensors_in(file: Path) -> dict[str, Weight]:
    if _is_lfs_pointer(file):
        raise InputError(f"{file} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
    try:
        with safe_open(reading(file), "numpy"), file.open("rb") as opened:  # the library checks the header's offsets
            length = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
            header = json.loads(opened.read(length))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is damaged, cut short or no safetensors file: {error}") from None
    header.pop("__metadata__", None)
    path, start = file.absolute(), _LENGTH_BYTES + length
    return {
        name: Weight(
            TensorType(dtype_named(entry["dtype"].lower()), tuple(entry["shape"])),
            FileRange(path, start + entry["data_offsets"][0]),
        )
        for name, entry in header.items()
        if entry["dtype"] in _FLOATS
    }


class Checkpoint:
    """A model's weights by name, in any dtype. One with no tensors gives weightless ones, for timing-only runs."""

    def __init__(self, name: str, tensors: Mapping[str, Weight]) -> None:
        self.name, self.tensors = name, tensors
        self._given: dict[tuple[str, TensorType], Weight] = {}
        """Graphs share a weight only if they hold the same object."""

    def weight(self, name: str, type: TensorType, copy: str = "") -> Weight:
        """The weight of that name. A tied one may be stored as `copy`, instead or as well."""
        if (name, type) not in self._given:
            stored = self.stored(name, type.shape, copy) if self.tensors else Weight(type)
            self._given[name, type] = _in_dtype(stored, type.dtype, name)
        return self._given[name, type]

    def stored(self, name: str, shape: Shape, copy: str = "") -> Weight:
        if EVERY_EXPERT in name:
            parts = tuple(self.stored(each, shape[1:]) for each in expert_names(name, shape[0]))
            return Weight(parts[0].type.with_shape(shape), Expression(_stacked, parts, 0, lambda: "stack"))
        if not (found := [self.tensors[each] for each in (name, copy) if each in self.tensors]):
            raise InputError(
                f"the checkpoint {self.name!r} has no floating-point tensor {name!r}, which its config needs"
            )
        if odd := next((weight.type for weight in found if weight.type.shape != shape), None):
            raise InputError(f"the checkpoint's {name!r} is {odd}, but its config needs the shape {list(shape)}")
        return found[0] if len(found) == 1 else _tied(found, name, copy)


def expert_names(stacked: str, experts: int) -> list[str]:
    return [stacked.replace(EVERY_EXPERT, str(expert)) for expert in range(experts)]


def _stacked(parts: Sequence[Array]) -> list[Array]:
    return [np.stack(parts).astype(parts[0].dtype, copy=False)]


def _tied(copies: Sequence[Weight], name: str, copy: str) -> Weight:
    def agreed(values: Sequence[Array]) -> Sequence[Array]:
        if not np.array_equal(values[0], values[1]):
            raise InputError(f"the config ties {copy!r} to {name!r}, but they differ; set tie_word_embeddings to false")
        return values

    return Weight(copies[0].type, Expression(agreed, tuple(copies), 0, lambda: "tied"))


def _in_dtype(weight: Weight, dtype: np.dtype[Any], name: str) -> Weight:
    if weight.type.dtype == dtype:
        return weight
    if dtype.itemsize > weight.type.dtype.itemsize:
        return Cast(dtype)(Constant(weight)()).weight or weight
    return rounded_weight(weight, PrecisionCast("--precision asks for it", dtype), name, [name.rpartition(".")[0]])
