"""Shares a global batch among ranks. An input's batch need not lie on its first axis, and some inputs have none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, islice, product
from typing import TypeAlias

import numpy as np

from npulab.api.simulating import Arrays
from npulab.api.trainees import Trainee
from npulab.compiler.frontend.signature import DeclaredInput
from npulab.compiler.training.options import Loss
from npulab.compiler.training.step import TARGET
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, Shape

Axes: TypeAlias = Mapping[str, int | None]
"""The axis along which each array is cut, or None if every rank gets it whole."""
MOST_TRIED = 32


def part_of(batch: Arrays, axes: Axes, index: int, parts: int) -> dict[str, Array]:
    """One of `parts` equal shares of a batch, cut along `axes`."""
    for name, axis in axes.items():
        if axis is not None and (size := batch[name].shape[axis]) % parts:
            raise InputError(f"{name!r} has a batch of {size}, which does not split evenly over {parts} ranks")
    return {
        name: batch[name] if axis is None else _part(batch[name], axis, index, parts) for name, axis in axes.items()
    }


def _part(array: Array, axis: int, index: int, parts: int) -> Array:
    size = array.shape[axis] // parts
    return array[(*[slice(None)] * axis, slice(index * size, (index + 1) * size))]


@dataclass(frozen=True)
class BatchSplitter:
    """Finds the batch axes of one model's inputs, and of its target."""

    trainee: Trainee
    batch: Arrays
    parts: int
    loss: Loss

    def batch_axes(self, *, with_values: bool) -> Axes:
        """Choose how to cut the batch: as the model declares, or else so that the model's shapes fit.

        Where that leaves a choice, the right cut is one on which the model gives its part of the whole batch's output.
        """
        if self.parts == 1:
            return dict.fromkeys(self._names)
        cuts = list(self._cuts())
        fitting = []
        for cut in filter(self._fits, cuts) if len(cuts) > 1 else ():
            if not with_values or self._gives_its_part(cut):
                return cut
            fitting.append(cut)
        if not fitting:
            return cuts[0]  # if it is wrong, compiling it tells why
        usual, *others = fitting
        for name, axis in usual.items():
            if axis is not None and {**usual, name: None} in others:
                raise InputError(
                    f"input {name!r} may hold a batch of {self.batch[name].shape[axis]}, or be the same for all ranks; "
                    "give its shape on one rank with --input-shape"
                )
        return usual

    @cached_property
    def _names(self) -> list[str]:
        return [name for name in (*(each.name for each in self.trainee.inputs), TARGET) if name in self.batch]

    def _cuts(self) -> Iterator[Axes]:
        """Yield cuts, the likeliest first: for each axis of the target, of all that has its length, then of less."""
        target = self.batch.get(TARGET, np.empty(()))
        declared = [each for each in self.trainee.inputs if each.name in self.batch]
        any_cut = False
        for target_axis in range(target.ndim) or [None]:
            length = None if target_axis is None else target.shape[target_axis]
            choices = {each.name: self._choices(each, length) for each in declared}
            if not any(length in self.batch[name].shape for name in choices):  # a sample gives several rows, or none
                choices = {name: sorted(axes, key=lambda axis: axis != 0) for name, axes in choices.items()}
            for cut in islice(_by_distance(choices), MOST_TRIED):
                lengths = {self.batch[name].shape[axis] for name, axis in cut.items() if axis is not None}
                if lengths and (not target_axis or lengths == {length}):
                    any_cut = True
                    yield cut | ({TARGET: target_axis} if TARGET in self.batch else {})
        if not any_cut:
            if fixed := next((each for each in declared if each.dims), None):
                raise self._wrong_size(fixed)
            yield dict.fromkeys(self._names) | ({TARGET: 0} if target.ndim else {})

    def _choices(self, declared: DeclaredInput, length: int | None) -> list[int | None]:
        shape = self.batch[declared.name].shape
        dims = declared.dims if declared.dims is not None and len(declared.dims) == len(shape) else ("",) * len(shape)
        if grown := [axis for axis, dim in enumerate(dims) if isinstance(dim, int) and dim != shape[axis]]:
            if shape[grown[0]] != dims[grown[0]] * self.parts:
                raise self._wrong_size(declared)
            return [grown[0]]
        names = {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, str)}
        if named := [axis for axis, name in names.items() if name.lower() in ("batch", "batch_size")]:
            return [named[0]] if shape[named[0]] > 1 else [None]
        alike = [axis for axis in names if shape[axis] == length]
        return [*alike, None, *([0] if 0 in names and 0 not in alike else [])]

    def _wrong_size(self, declared: DeclaredInput) -> InputError:
        rows = (declared.dims or [0])[0]
        needed = f"{rows * self.parts} rows" if isinstance(rows, int) else "those sizes beside its batch"
        return InputError(
            f"input {declared.name!r} is {declared} on each of {self.parts} ranks, so the global batch needs "
            f"{needed}; got the shape {list(self.batch[declared.name].shape)}"
        )

    def _fits(self, cut: Axes) -> bool:
        with suppress(InputError):
            shapes: dict[str, Shape] = {name: each.shape for name, each in self._last_part(cut).items()}
            target, found = shapes.pop(TARGET, None), self.trainee.prediction_shape(shapes)
            return found is None or target in (None, found if self.loss is Loss.MSE else found[:-1])
        return False

    def _gives_its_part(self, cut: Axes) -> bool:
        if self._whole is None:
            return False
        found, axis = self._prediction(self._last_part(cut)), cut.get(TARGET)
        wanted = self._whole if axis is None else _part(self._whole, axis, self.parts - 1, self.parts)
        if found is None or found.shape != wanted.shape:
            return False
        # Sums are rounded in another order when there are fewer rows.
        tolerance = 1e-4 if found.itemsize >= 4 else 3e-2
        found, wanted = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (found, wanted))
        return bool(np.abs(found - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(initial=0))

    @cached_property
    def _whole(self) -> Array | None:
        return self._prediction({name: self.batch[name] for name in self._names})

    def _prediction(self, batch: Arrays) -> Array | None:
        with suppress(InputError):
            return self.trainee.prediction({name: array for name, array in batch.items() if name != TARGET})
        return None

    def _last_part(self, cut: Axes) -> Arrays:
        return part_of(self.batch, cut, self.parts - 1, self.parts)


def _by_distance(choices: Mapping[str, Sequence[int | None]]) -> Iterator[dict[str, int | None]]:
    """Yield every input's first choice, then the cuts in which one input takes another, then two, and so on."""
    usual = {name: axes[0] for name, axes in choices.items()}
    undecided = [name for name, axes in choices.items() if len(axes) > 1]
    for count in range(len(undecided) + 1):
        for names in combinations(undecided, count):
            for axes in product(*(choices[name][1:] for name in names)):
                yield usual | dict(zip(names, axes, strict=True))
