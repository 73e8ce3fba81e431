"""The `.npum` file: a fixed prefix, the weights, and a compressed JSON description. It holds data only, never code."""

import struct
import zlib
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from npulab.compiler.atomic import publish, scratch_beside
from npulab.compiler.directives.memory import WeightFiles
from npulab.compiler.graph import Weight
from npulab.compiler.graph.weights import Fill, Stored
from npulab.compiler.model import Model
from npulab.compiler.weight_files import External, WeightReader, WeightWriter
from npulab.simulator.errors import InputError, describe_invalid
from npulab.simulator.tensors import Array, TensorType

MAGIC = b"NPULABM\n"
FORMAT = 1
WEIGHT_ALIGNMENT = 512
_PREFIX = struct.Struct("<8sIQQII")
_CHUNK = 1 << 22


class _Prefix(NamedTuple):
    magic: bytes
    format: int
    description_start: int
    file_size: int
    weights_crc: int
    description_crc: int


@dataclass(frozen=True)
class _WeightEntry:
    source: Literal["file", "fill", "none"]
    offset: int = 0
    element: bytes = b""
    external: External | None = None
    """Set if the file is not the model's own."""


@dataclass(frozen=True)
class _Description:
    __pydantic_config__ = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    model: Model
    weights: tuple[_WeightEntry, ...]


_DESCRIPTION = TypeAdapter(_Description)


def is_compiled(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC or path.suffix.lower() == ".npum"


def require_replaceable(target: Path) -> None:
    """A slip of the hand must not cost a source model."""
    if target.is_dir():
        raise InputError(f"{target} is a folder; name the .npum file to write")
    if target.exists() and not target.is_file():  # such as a pipe or the null device, which a rename would destroy
        raise InputError(f"{target} is not a regular file; name the .npum file to write")
    if target.exists() and target.stat().st_size and not is_compiled(target):
        raise InputError(f"{target} exists and is not a compiled model, so it is left alone; name a .npum file")


def write_model(model: Model, path: str | PathLike[str]) -> None:
    target = Path(path)
    require_replaceable(target)
    with scratch_beside(target) as scratch:
        draft, mode = scratch / "model", model.options.directives.memory.weight_files
        beside = None if mode is WeightFiles.NONE else WeightWriter(target, scratch, mode)
        with draft.open("w+b") as file:
            file.write(bytes(_PREFIX.size))
            entries = tuple(_write_weight(file, weight, beside) for weight in model.weights)
            start = file.tell()
            description = zlib.compress(_DESCRIPTION.dump_json(_Description(model, entries)))
            file.write(description)
            checksums = _weights_crc(file, start), zlib.crc32(description)
            file.seek(0)
            file.write(_PREFIX.pack(MAGIC, FORMAT, start, start + len(description), *checksums))
        if beside:
            beside.publish()
        publish(draft, target)


def read_model(path: Path, *, verify_weights: bool = True) -> Model:
    """The weights are mapped, not read. Verifying their checksum reads them once, in small pieces."""
    with path.open("rb") as file:
        prefix = _read_prefix(file, path)
        file.seek(prefix.description_start)
        packed = file.read()
        if zlib.crc32(packed) != prefix.description_crc:
            raise _damaged(path, "its tasks fail their checksum")
        if verify_weights and _weights_crc(file, prefix.description_start) != prefix.weights_crc:
            raise _damaged(path, "its weights fail their checksum")
        mapped = np.asarray(np.memmap(file, np.uint8, "r"))
    try:
        description = _DESCRIPTION.validate_json(zlib.decompress(packed))
    except zlib.error as error:
        raise _damaged(path, str(error)) from None
    except ValidationError as error:
        raise _damaged(path, describe_invalid(error)) from None
    entries = zip(description.weights, description.model.program.preloaded, strict=True)
    beside = WeightReader(path, verify=verify_weights)
    weights = (
        beside.weight(entry.external, operand.tensor, operand.type)
        if entry.external
        else _weight(entry, operand.type, mapped)
        for entry, operand in entries
    )
    return replace(description.model, weights=tuple(weights))


def _write_weight(file: BinaryIO, weight: Weight, beside: WeightWriter | None) -> _WeightEntry:
    if isinstance(weight.source, Fill):
        return _WeightEntry("fill", element=weight.source.element)
    if not weight.has_values():
        return _WeightEntry("none")
    if beside and weight.type.nbytes:
        return _WeightEntry("file", external=beside.add(weight))
    file.write(bytes(-file.tell() % WEIGHT_ALIGNMENT))
    entry = _WeightEntry("file", file.tell())
    file.write(weight.content())
    return entry


def _weight(entry: _WeightEntry, type: TensorType, mapped: Array) -> Weight:
    if entry.source == "file":
        return Weight(type, Stored(lambda: mapped[entry.offset :][: type.nbytes].view(type.dtype).reshape(type.shape)))
    return Weight(type, Fill(entry.element) if entry.source == "fill" else None)


def _read_prefix(file: BinaryIO, path: Path) -> _Prefix:
    head = file.read(_PREFIX.size)
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise InputError(f"{path} is not a compiled npulab model; `npulab compile` makes one")
    if len(head) < _PREFIX.size:
        raise _damaged(path, "it is truncated")
    prefix = _Prefix(*_PREFIX.unpack(head))
    if prefix.format != FORMAT:
        remedy = "upgrade npulab" if prefix.format > FORMAT else "compile it again"
        raise InputError(f"{path} has format {prefix.format}, and this npulab reads format {FORMAT}; {remedy}")
    if (size := path.stat().st_size) != prefix.file_size or prefix.description_start > size:
        raise _damaged(path, f"it has {size:,} bytes in place of {prefix.file_size:,}, so it may be truncated")
    return prefix


def _weights_crc(file: BinaryIO, end: int) -> int:
    checksum = 0
    for start in range(file.seek(_PREFIX.size), end, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, end - start)), checksum)
    return checksum


def _damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged: {how}; copy or compile it again")
