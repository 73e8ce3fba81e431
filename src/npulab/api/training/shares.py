"""A rank's share of the global batch, and the micro-batches in which it takes that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npulab.api.simulating import Arrays
from npulab.api.training.batch_axes import BatchSplitter, is_batch, part_of, samples_in
from npulab.compiler.frontend.shapes import fixed
from npulab.compiler.frontend.signature import UNNAMED, Dim
from npulab.compiler.frontend.trainee import Axes, Trainee
from npulab.compiler.training.losses import TARGET
from npulab.compiler.training.options import Loss, TrainingOptions
from npulab.compiler.training.trainable import MicroBatches
from npulab.simulator.errors import InputError, nearest_divisors
from npulab.simulator.program.tensors import Shape


@dataclass(frozen=True)
class RankShare:
    axes: Axes
    shapes: Mapping[str, Shape]
    """The shapes of the model's inputs in one micro-batch."""
    micro_batches: MicroBatches


class _FixedBatch(NamedTuple):
    """A batch size that the model's file fixes, and the size that the batch has in its place."""

    input: str
    size: int
    given: int


def find_share(
    trainee: Trainee, batch: Arrays | None, training: TrainingOptions, micro_batch: int | None, *, with_values: bool
) -> RankShare:
    """How each rank takes its share of the global `batch`. Without one, the trainee's stated shapes are a share's."""
    arrays, shards = (_blank_share(trainee), 1) if batch is None else (batch, training.shards)
    in_file = _fixed_batch(trainee, arrays, micro_batch)
    turns = _turns_of_fixed(in_file, shards, micro_batch) if in_file else 1
    chooses = micro_batch is not None and not in_file
    inputs = [
        replace(each, dims=trainee.share[each.name]) if each.name in trainee.share and turns == 1 < shards else each
        for each in trainee.inputs
    ]
    called = "ranks" if turns == 1 < shards else "micro-batches"
    splitter = BatchSplitter(trainee, inputs, arrays, shards * turns, training.loss, called)
    is_cut = shards * turns > 1 or chooses
    axes = splitter.batch_axes(with_values=with_values and batch is not None) if is_cut else splitter.uncut
    _require_stated_shapes(trainee, part_of(arrays, axes, 0, shards))
    if micro_batch and chooses and trainee.inputs:
        turns = _turns_of(micro_batch, samples_in(arrays, axes) // shards, trainee)
    if batch is None and turns == 1:
        return RankShare({}, trainee.share, MicroBatches())
    part = part_of(arrays, axes, 0, shards * turns)
    shapes = {each.name: part[each.name].shape for each in trainee.inputs if each.name in part}
    if batch is None and training.loss is not Loss.OUTPUT:
        axes = {**axes, TARGET: 0}
    stacked = [name for name, axis in axes.items() if axis is not None and turns > 1]
    return RankShare(axes, {**trainee.share, **shapes}, MicroBatches(turns, stacked))


def _blank_share(trainee: Trainee) -> Arrays:
    """Arrays that take no memory, for the inputs whose shapes the user has stated or the model fixes."""
    named: dict[Dim, int] = {}
    for each in trainee.inputs:
        named.update(zip(each.dims or (), trainee.share.get(each.name, ()), strict=False))
    named.pop(UNNAMED, None)
    shapes = {each.name: trainee.share.get(each.name, fixed(each.open_shape(named))) for each in trainee.inputs}
    return {name: np.broadcast_to(0, shape) for name, shape in shapes.items() if shape is not None}


def _fixed_batch(trainee: Trainee, batch: Arrays, micro_batch: int | None) -> _FixedBatch | None:
    """It lies on the first input's first axis, or wherever the batch outgrows a size that is `micro_batch`."""
    given = [(each.name, each.dims, batch[each.name].shape) for each in trainee.inputs if each.name in batch]
    sizes = [
        (name, axis, dim, size)
        for name, dims, shape in given
        for axis, (dim, size) in enumerate(zip(dims or [UNNAMED] * len(shape), shape, strict=False))
    ]
    for position, (name, _, dim, size) in enumerate(sizes):
        if isinstance(dim, int) and 0 < dim < size and (not position or dim == micro_batch):
            return _FixedBatch(name, dim, size)
    is_open = any(isinstance(dim, str) and (not axis or is_batch(dim)) for _, axis, dim, _ in sizes)
    match sizes:
        case [(name, _, int(dim), size), *_] if dim and not is_open:
            return _FixedBatch(name, dim, size)
    return None


def _turns_of_fixed(batch: _FixedBatch, shards: int, micro_batch: int | None) -> int:
    if micro_batch not in (None, batch.size):
        raise InputError(
            f"the model fixes the batch size of {batch.input!r} at {batch.size}, so that is its micro-batch and "
            f"{micro_batch} cannot be; drop --micro-batch, or export the model with an open batch size"
        )
    turns, left = divmod(batch.given, batch.size * shards)
    return 1 if left or not turns else turns  # what does not fit is refused as it is cut, or imported


def _turns_of(micro_batch: int, samples: int, trainee: Trainee) -> int:
    if not samples:
        trainee.prediction_shape(trainee.share)  # an open dimension has the better message
        raise InputError("--micro-batch finds no input that holds a batch to cut")
    if samples % micro_batch:
        nearest = nearest_divisors(micro_batch, samples)
        raise InputError(
            f"a micro-batch of {micro_batch} does not divide a rank's share of {samples} samples; "
            f"try --micro-batch {' or '.join(map(str, nearest))}"
        )
    return samples // micro_batch


def _require_stated_shapes(trainee: Trainee, share: Arrays) -> None:
    for name, stated in trainee.share.items():
        if name in share and share[name].shape != stated:
            raise InputError(
                f"input {name!r} has shape {list(share[name].shape)} on each rank, but --input-shape or the example "
                f"inputs say {list(stated)}"
            )
