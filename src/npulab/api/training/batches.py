"""A stream of global batches, one for each step, all with the first one's shapes."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np

from npulab.api.simulating import Arrays, Inputs, arrays_of
from npulab.runtime.execution import MAX_STEPS
from npulab.runtime.inputs import as_arrays
from npulab.simulator.errors import InputError, some

MOST_READ_AHEAD = 1 << 30
"""The bytes of batches that may be read only to learn how many there are."""


class BatchStream:
    """Reads each batch when its step needs it. Only a source of unknown length, with no `steps`, is read ahead."""

    def __init__(self, source: Iterable[Mapping[str, Any]] | Inputs, steps: int | None) -> None:
        batches = _unstacked(arrays_of(source)) if isinstance(source, str | PathLike | Mapping) else source
        if not isinstance(batches, Iterable):
            raise InputError(f"batches must be an iterable of batches, or an .npz file; got a {type(source).__name__}")
        length, self._unread = _length(batches), _alike(iter(batches))
        self._kept = list(islice(self._unread, 1)) if steps or length else _all_of(self._unread)
        if not self._kept:
            raise InputError("there are no batches")
        self.first = self._kept[0]
        self.steps = steps or length or len(self._kept)
        if self.steps > MAX_STEPS:
            raise _too_many()
        if length is not None and length < self.steps:
            raise self._too_few(length)

    def later(self, *, keep: bool) -> Iterator[Arrays]:
        """The batches after the first. With `keep`, another call gives the same ones again."""
        yield from self._kept[1:]
        for step in range(len(self._kept), self.steps):
            if (batch := next(self._unread, None)) is None:
                raise self._too_few(step)
            if keep:
                self._kept.append(batch)
            yield batch

    def _too_few(self, count: int) -> InputError:
        return InputError(f"{self.steps} steps need a batch each, but the batches end after {count}")


def _too_many() -> InputError:
    return InputError("the batches are too many to take them all, or never end; give the number of steps")


def _unstacked(arrays: Arrays) -> list[Arrays]:
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) > 1 or () in lengths:
        shapes = some(f"{name!r} is {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"the arrays of --batches need a leading axis of steps, of one length; but {shapes}")
    return [{name: array[step] for name, array in arrays.items()} for (steps,) in lengths for step in range(steps)]


def _length(batches: object) -> int | None:
    with suppress(TypeError):  # PyTorch's DataLoader has `__len__` even where its data set has none
        return len(batches) if isinstance(batches, Sized) else None
    return None


def _alike(batches: Iterator[Any]) -> Iterator[Arrays]:
    """Copies of `batches`, since a source may fill the same arrays again."""
    shapes = None
    for number, given in enumerate(batches, 1):
        if not isinstance(given, Mapping):
            raise InputError(f"batch {number} must map each input's name to an array, but is a {type(given).__name__}")
        batch = {name: np.array(array) for name, array in as_arrays(given).items()}
        shapes = shapes or {name: array.shape for name, array in batch.items()}
        if batch.keys() != shapes.keys():
            held, wanted = (some(map(repr, names)) or "nothing" for names in (batch, shapes))
            raise InputError(f"batch {number} holds {held}, but the first holds {wanted}")
        if odd := [name for name, shape in shapes.items() if batch[name].shape != shape]:
            raise InputError(
                f"in batch {number}, {odd[0]!r} has shape {list(batch[odd[0]].shape)}, but the step was compiled for "
                f"the first batch's {list(shapes[odd[0]])}; pad the batches to one shape, or drop a short last one"
            )
        yield batch


def _all_of(batches: Iterator[Arrays]) -> list[Arrays]:
    found = []
    for batch in batches:
        found.append(batch)
        if len(found) > MAX_STEPS or (len(found) - 1) * sum(each.nbytes for each in batch.values()) > MOST_READ_AHEAD:
            raise _too_many()
    return found
