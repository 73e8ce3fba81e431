"""Each rank's outputs or weights in a run folder, where values that several ranks hold are stored once.

`NAME.npz` has the arrays that most users want. With several ranks, `rank_NAME.npz` has every other array as
`RANK/NAME`, under the first rank that holds it, and an index of what each rank holds.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from npulab.runtime.npz import read_arrays, write_arrays
from npulab.runtime.outputs import flattened
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array

Arrays: TypeAlias = Mapping[str, Array]
_INDEX = "index"
"""For each rank, as JSON: its arrays' names, each with its key in this file, or null if it is in the main file."""
_READ_AT_ONCE = 1 << 22


def write_ranks(folder: Path, kind: str, main: Arrays, ranks: Sequence[Arrays]) -> None:
    if shown := flattened(main):
        write_arrays(folder / f"{kind}.npz", shown)
    if len(ranks) < 2 or not any(ranks):
        return
    keys: dict[tuple[object, ...], str | None] = {_identity(name, array): None for name, array in shown.items()}
    others: dict[str, Array] = {}
    index: list[dict[str, str | None]] = [{} for _ in ranks]
    for rank, arrays in enumerate(ranks):
        for name, array in flattened(arrays).items():
            key = index[rank][name] = keys.setdefault(_identity(name, array), f"{rank}/{name}")
            if key:
                others.setdefault(key, array)
    listed = np.array([json.dumps(entry).encode() for entry in index])
    write_arrays(folder / f"rank_{kind}.npz", {_INDEX: listed, **others})


def _identity(name: str, array: Array) -> tuple[object, ...]:
    """A key that compares named arrays by their bytes, so that a NaN equals itself and -0 is not 0."""
    return name, array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def read_ranks(folder: Path, kind: str, ranks: int) -> list[Arrays]:
    """A folder with the main file alone has one rank's arrays."""
    main, others = (_StoredFile(folder / f"{prefix}{kind}.npz") for prefix in ("", "rank_"))
    if others.exists:
        return [_StoredRank(rank, main, others) for rank in range(ranks)]
    return [_StoredRank(0, main, None)] if main.exists else []


class _StoredFile:
    """An `.npz` file as it was when its run was opened.

    It may be far larger than the trace, and most readers of a run never want it. So only its end is read at once, which
    is all of a small file, and in a large one holds the checksums that tell it from a later run's.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.exists = path.absolute(), path.is_file()
        self._end = b""
        if self.exists:
            with path.open("rb") as file:
                self._end = _end_of(file)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        try:
            if len(self._end) < _READ_AT_ONCE:
                return read_arrays(io.BytesIO(self._end)) if self.exists else {}
            with self.path.open("rb") as file:
                if _end_of(file) == self._end:
                    return read_arrays(file)
        except ValueError:
            raise InputError(f"{self.path} is damaged: it is not an .npz file of arrays") from None
        except FileNotFoundError:
            pass
        raise InputError(f"{self.path} was replaced or removed after this run was loaded, and before it was read")


def _end_of(file: io.BufferedReader) -> bytes:
    file.seek(max(file.seek(0, io.SEEK_END) - _READ_AT_ONCE, 0))
    return file.read()


class _StoredRank(Mapping[str, Array]):
    def __init__(self, rank: int, main: _StoredFile, others: _StoredFile | None) -> None:
        self._rank, self._main, self._others = rank, main, others

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        if not self._others:
            return self._main.arrays
        main, others = self._main.arrays, self._others.arrays
        try:
            index: dict[str, Any] = json.loads(others[_INDEX][self._rank])
            return {name: others[key] if key else main[name] for name, key in index.items()}
        except (LookupError, ValueError, TypeError, AttributeError):
            raise InputError(f"{self._others.path} is damaged, or does not belong to {self._main.path}") from None

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)
