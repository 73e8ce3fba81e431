"""Finds the axes along which a batch is cut. That need not be an input's first, and some inputs hold no batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, islice, product

import numpy as np

from npulab.api.simulating import Arrays
from npulab.compiler.frontend.signature import DeclaredInput
from npulab.compiler.frontend.trainee import Axes, Trainee
from npulab.compiler.training.losses import TARGET
from npulab.compiler.training.options import Loss
from npulab.simulator.errors import InputError, nearest_multiples
from npulab.simulator.program.tensors import Array

MOST_TRIED = 32


def part_of(batch: Arrays, axes: Axes, index: int, parts: int) -> dict[str, Array]:
    """One of `parts` equal shares of a batch, cut along `axes`."""
    for name, axis in axes.items():
        if axis is not None and (size := batch[name].shape[axis]) % parts:
            nearest = nearest_multiples(size, parts)
            raise InputError(
                f"{name!r} has a batch of {size}, which does not split evenly over {parts} ranks that share it; "
                f"try a batch of {nearest}"
            )
    return {
        name: batch[name] if axis is None else _part(batch[name], axis, index, parts) for name, axis in axes.items()
    }


def samples_in(batch: Arrays, axes: Axes) -> int:
    """How many samples a batch holds, or 0 if nothing is cut. In some arrays each may have several rows."""
    return math.gcd(*(batch[name].shape[axis] for name, axis in axes.items() if axis is not None))


def is_batch(dimension: str) -> bool:
    return dimension.lower() in ("batch", "batch_size")


def _part(array: Array, axis: int, index: int, parts: int) -> Array:
    size = array.shape[axis] // parts
    return array[(*[slice(None)] * axis, slice(index * size, (index + 1) * size))]


@dataclass(frozen=True)
class BatchSplitter:
    """Finds the batch axes of one model's inputs, and of its target."""

    trainee: Trainee
    inputs: Sequence[DeclaredInput]
    """The inputs, as far as it is known how one part has them."""
    batch: Arrays
    parts: int
    """How many parts are wanted, or 1 if that will follow from the axes."""
    loss: Loss
    called: str
    """What the parts are, to the user."""

    @cached_property
    def uncut(self) -> Axes:
        return {name: None for name in (*(each.name for each in self.inputs), TARGET) if name in self.batch}

    def batch_axes(self, *, with_values: bool) -> Axes:
        """Choose how to cut the batch: as the model declares, or else so that the model's shapes fit.

        Where that leaves a choice, the right cut is one on which the model gives its part of the whole batch's output.
        """
        if (known := self.trainee.batch_axes) is not None:
            return {name: known.get(name) for name in self.uncut}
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
                remedy = "give its shape on one rank with --input-shape"
                if self.called != "ranks":
                    remedy = "call its batch dimension 'batch', or make it a weight of the model"
                raise InputError(
                    f"input {name!r} may hold a batch of {self.batch[name].shape[axis]}, or be the same for all "
                    f"{self.called}; {remedy}"
                )
        return usual

    @cached_property
    def _has_target(self) -> bool:
        """A model that computes its own loss may have an input of that name."""
        return TARGET in self.batch and self.loss is not Loss.OUTPUT

    def _cuts(self) -> Iterator[Axes]:
        """Yield cuts, the likeliest first: for each axis of the target, of all that has its length, then of less.

        Without a target, the first input stands in for it.
        """
        declared = [each for each in self.inputs if each.name in self.batch]
        shapes = (self.batch[name].shape for name in ([TARGET] if self._has_target else self.uncut))
        leading, any_cut = next(filter(None, shapes), ()), False
        for leading_axis in range(len(leading)) or [None]:
            length = None if leading_axis is None else leading[leading_axis]
            choices = {each.name: self._choices(each, length) for each in declared}
            if not any(length in self.batch[name].shape for name in choices):  # a sample gives several rows, or none
                choices = {name: sorted(axes, key=lambda axis: axis != 0) for name, axes in choices.items()}
            for cut in islice(_by_distance(choices), MOST_TRIED):
                lengths = {self.batch[name].shape[axis] for name, axis in cut.items() if axis is not None}
                if lengths and (not leading_axis or lengths == {length}):
                    any_cut = True
                    yield cut | ({TARGET: leading_axis} if self._has_target else {})
        if not any_cut:
            if self.parts > 1 and (fixed := next((each for each in declared if each.dims), None)):
                raise self._wrong_size(fixed)
            yield {**self.uncut, **({TARGET: 0} if self._has_target and leading else {})}

    def _choices(self, declared: DeclaredInput, length: int | None) -> list[int | None]:
        shape = self.batch[declared.name].shape
        dims = declared.dims if declared.dims is not None and len(declared.dims) == len(shape) else ("",) * len(shape)
        if grown := [axis for axis, dim in enumerate(dims) if isinstance(dim, int) and dim != shape[axis]]:
            if self.parts == 1:  # importing it tells what is wrong
                return [None]
            if shape[grown[0]] != dims[grown[0]] * self.parts:
                raise self._wrong_size(declared)
            return [grown[0]]
        names = {axis: dim for axis, dim in enumerate(dims) if isinstance(dim, str)}
        if named := [axis for axis, name in names.items() if is_batch(name)]:
            return [named[0]] if shape[named[0]] > 1 else [None]
        alike = [axis for axis in names if shape[axis] == length]
        return [*alike, None, *([0] if 0 in names and 0 not in alike else [])]

    def _wrong_size(self, declared: DeclaredInput) -> InputError:
        rows = (declared.dims or [0])[0]
        needed = f"{rows * self.parts} rows" if isinstance(rows, int) else "those sizes beside its batch"
        return InputError(
            f"input {declared.name!r} is {declared} on each of {self.parts} {self.called}, so the global batch needs "
            f"{needed}; got the shape {list(self.batch[declared.name].shape)}"
        )

    def _fits(self, cut: Axes) -> bool:
        with suppress(InputError):
            part = self._last_part(cut)
            found = self.trainee.prediction_shape({name: each.shape for name, each in self._inputs(part).items()})
            if found is None or not self._has_target:
                return True
            return part[TARGET].shape == (found if self.loss is Loss.MSE else found[:-1])
        return False

    def _gives_its_part(self, cut: Axes) -> bool:
        if self._whole is None:
            return False
        if self.loss is Loss.OUTPUT:
            return self._gives_a_mean(cut, self._whole)
        axis, parts = cut.get(TARGET), self._parts(cut)
        wanted = self._whole if axis is None else _part(self._whole, axis, parts - 1, parts)
        return _is_close(self._prediction(self._last_part(cut)), wanted)

    def _gives_a_mean(self, cut: Axes, whole: Array) -> bool:
        """Whether the model's own loss is like a mean: it lies among the parts' losses, and repeats change nothing."""
        parts = [part_of(self.batch, cut, index, self._parts(cut)) for index in range(self._parts(cut))]
        losses = [loss for loss in map(self._prediction, parts) if loss is not None]
        if len(losses) < len(parts):
            return False
        twice = {name: np.concatenate([parts[0][name]] * 2, axis) for name, axis in cut.items() if axis is not None}
        nearest = np.clip(whole, np.fmin.reduce(losses), np.fmax.reduce(losses))
        return _is_close(nearest, whole) and _is_close(self._prediction(parts[0] | twice), losses[0])

    @cached_property
    def _whole(self) -> Array | None:
        return self._prediction({name: self.batch[name] for name in self.uncut})

    def _prediction(self, batch: Arrays) -> Array | None:
        with suppress(InputError):
            return self.trainee.prediction(self._inputs(batch))
        return None

    def _inputs(self, batch: Arrays) -> Arrays:
        return {name: array for name, array in batch.items() if name != TARGET or not self._has_target}

    def _parts(self, cut: Axes) -> int:
        """The number of parts with which a cut is tried: those that are wanted, or else the fewest that it allows."""
        samples = samples_in(self.batch, cut)
        return self.parts if self.parts > 1 else next((n for n in range(2, samples + 1) if not samples % n), 2)

    def _last_part(self, cut: Axes) -> Arrays:
        return part_of(self.batch, cut, self._parts(cut) - 1, self._parts(cut))


def _is_close(found: Array | None, wanted: Array) -> bool:
    if found is None or found.shape != wanted.shape:
        return False
    # Sums are rounded in another order when there are fewer rows.
    tolerance = 1e-4 if wanted.itemsize >= 4 else 3e-2
    found, wanted = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (found, wanted))
    return bool(np.abs(found - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(initial=0))


def _by_distance(choices: Mapping[str, Sequence[int | None]]) -> Iterator[dict[str, int | None]]:
    """Yield every input's first choice, then the cuts in which one input takes another, then two, and so on."""
    usual = {name: axes[0] for name, axes in choices.items()}
    undecided = [name for name, axes in choices.items() if len(axes) > 1]
    for count in range(len(undecided) + 1):
        for names in combinations(undecided, count):
            for axes in product(*(choices[name][1:] for name in names)):
                yield usual | dict(zip(names, axes, strict=True))
