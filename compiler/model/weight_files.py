"""Weights that a compiled model keeps in files beside it. Each is known by its SHA-256, and is stored once."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from npulab.compiler.directives.memory import WeightFiles
from npulab.compiler.files.delivery import digest_of
from npulab.compiler.graph.weights import FileRange, Stored, Weight
from npulab.simulator.engine.memory import ALIGNMENT
from npulab.simulator.errors import InputError, printable
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.reading import reading

FOLDER = "weight"
_LONGEST_STEM = 255 - len("_weight_combined")


@dataclass(frozen=True)
class External:
    location: Annotated[str, Field(pattern=rf"^({FOLDER}/weight_[0-9a-f]{{64}}|[^/\\]*_weight_combined)$")]
    """The file's path from the model's folder, which it cannot leave."""
    offset: NonNegativeInt
    sha256: str


def combined_file(model: Path) -> str:
    """The name of a model's one weight file. A digest stands for a stem that a `location` cannot hold."""
    stem, spelt = model.stem, os.fsencode(model.stem)
    if len(spelt) > _LONGEST_STEM or "\\" in printable(stem):
        stem = hashlib.sha256(spelt).hexdigest()[:16]
    return f"{stem}_weight_combined"


class WeightWriter:
    """Writes weights into the `draft` of the folder of `target`, but no separate file that is already there."""

    def __init__(self, target: Path, draft: Path, mode: WeightFiles) -> None:
        self._folder, self._draft = target.parent, draft
        self._combined = combined_file(target) if mode is WeightFiles.COMBINED else None
        self._written: dict[str, External] = {}

    def add(self, weight: Weight) -> External:
        data = weight.content()
        digest = hashlib.sha256(data).hexdigest()
        location = self._combined or f"{FOLDER}/weight_{digest}"
        if digest in self._written:
            return self._written[digest]
        if not self._combined and (shared := self._folder / location).is_file() and digest_of(shared) == digest:
            return self._written.setdefault(digest, External(location, 0, digest))
        (self._draft / location).parent.mkdir(exist_ok=True)
        with (self._draft / location).open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            self._written[digest] = External(location, file.tell(), digest)
            file.write(data)
        return self._written[digest]


class WeightReader:
    def __init__(self, model: Path, *, verify: bool) -> None:
        self._model, self._verify = model, verify
        self._mapped: dict[Path, Array] = {}

    def weight(self, entry: External, name: str, type: TensorType) -> Weight:
        """A lazy weight. Its file must be there now, but is read only to verify it."""
        path = reading(self._model.absolute().parent / entry.location)
        what = f"{self._model} keeps weight {name!r} in {entry.location}"
        if not path.is_file():
            raise InputError(f"{what}, which is missing; put it beside the model")
        if path.stat().st_size < entry.offset + type.nbytes:
            raise InputError(f"{what}, which is too short; it may be truncated")
        is_own = entry.location.startswith(f"{FOLDER}/")
        weight = Weight(type, FileRange(path, entry.offset) if is_own else self._slice(path, entry.offset, type))
        if self._verify and hashlib.sha256(weight.content()).hexdigest() != entry.sha256:
            raise InputError(f"{what}, which holds other values; it is damaged, or belongs to another build")
        return weight

    def _slice(self, path: Path, offset: int, type: TensorType) -> Stored:
        """A part of a combined file, which is mapped now because a later build may replace it."""
        if path not in self._mapped:
            self._mapped[path] = np.asarray(np.memmap(path, np.uint8, "r"))
        data = self._mapped[path][offset : offset + type.nbytes]
        return Stored(lambda: data.view(type.dtype).reshape(type.shape))
