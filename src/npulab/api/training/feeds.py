"""Deals each global batch out to the ranks, in the form that their steps take it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from npulab.api.simulating import Arrays, only
from npulab.api.training.batch_axes import part_of
from npulab.api.training.setup import Setup
from npulab.api.training.shares import RankShare
from npulab.compiler.frontend.trainee import Axes, Trainee
from npulab.compiler.model import Model
from npulab.compiler.model.record import Port
from npulab.compiler.training.counts import Divisors
from npulab.compiler.training.losses import TARGET
from npulab.compiler.training.options import Loss
from npulab.compiler.training.step import Step
from npulab.options import RunGroup
from npulab.runtime.feeds import Feed
from npulab.runtime.inputs import bind, made_up
from npulab.runtime.limits import require_host_memory
from npulab.simulator.errors import InputError


@dataclass(frozen=True, eq=False)
class _Intake:
    """How the ranks that run one model take a global batch."""

    model: Model
    trainee: Trainee
    counts: Divisors
    share: RankShare
    shards: int
    with_values: bool

    @cached_property
    def ports(self) -> list[Port]:
        """The inputs that come from the batch, as one micro-batch has them."""
        stacked = self.share.micro_batches.stacked
        given = (port for port in self.model.inputs if port.name not in self.counts.sums)
        return [_unstacked(port) if port.name in stacked else port for port in given]

    def given(self, batch: Arrays) -> list[Feed]:
        """A feed for each position in a data-parallel group."""
        return self._feeds(batch, only((port.name for port in self.ports), self.share.axes))

    def invented(self, seed: int, intakes: Iterable["_Intake"]) -> list[Feed]:
        """Feeds of a made-up batch. All stages of a model draw the same one, and take of it what they read."""
        ports = _strictest(port for other in intakes if other.trainee is self.trainee for port in other.ports)
        names = tuple(port.name for port in ports if port.name not in self.trainee.derived)
        if not self.with_values:
            return [Feed(self.model, self._counted([]), made_up=names)] * self.shards
        drawn = made_up(ports, seed, self.shards * self.share.micro_batches.turns)
        batch = self.trainee.prepared(only(names, drawn))
        feeds = self._feeds(batch, {port.name: 0 if batch[port.name].ndim else None for port in self.ports})
        return [replace(feed, made_up=names) for feed in feeds]

    def _feeds(self, batch: Arrays, axes: Axes) -> list[Feed]:
        turns, stacked = self.share.micro_batches
        count = self.shards * turns
        parts = [bind(self.ports, part_of(batch, axes, index, count)) for index in range(count)]
        counted, feeds = self._counted(parts), []
        for own in (parts[start : start + turns] for start in range(0, count, turns)):
            joined = {name: np.stack([part[name] for part in own]) for name in own[0] if name in stacked}
            feeds.append(Feed(self.model, {**own[0], **joined, **counted}))
        return feeds

    def _counted(self, parts: Sequence[Arrays]) -> Arrays:
        means = self.counts.means_over(parts) if self.with_values else dict.fromkeys(self.counts.sums, 1.0)
        return {name: np.array(mean) for name, mean in means.items()}


def _strictest(ports: Iterable[Port]) -> list[Port]:
    """For each name, the port that allows the fewest indices."""
    by_name: defaultdict[str, list[Port]] = defaultdict(list)
    for port in ports:
        by_name[port.name].append(port)
    return [min(alike, key=lambda port: port.index_limit or math.inf) for alike in by_name.values()]


def _unstacked(port: Port) -> Port:
    type = port.operand.type
    return replace(port, operand=replace(port.operand, type=type.with_shape(type.shape[1:])))


def feeds_for(
    setup: Setup, steps: Sequence[Step], models: Sequence[Model], later: Iterator[Arrays] | None, options: RunGroup
) -> list[Feed]:
    """Each rank's feed: its share of the setup's batch, or of a made-up one, and then of each of the `later` ones."""
    training, with_values = setup.training, not options["timing_only"]
    intakes = {
        model: _Intake(model, trainee, step.counts, share, training.shards, with_values)
        for model, trainee, step, share in zip(models, setup.trainees, steps, setup.shares, strict=True)
    }
    position = {rank: index for group in training.data_parallel for index, rank in enumerate(group)}

    def dealt(batch: Arrays | None) -> list[Feed]:
        by_model = {
            model: intake.invented(options["seed"], intakes.values()) if batch is None else intake.given(batch)
            for model, intake in intakes.items()
        }
        return [by_model[model][position[rank]] for rank, model in enumerate(models)]

    if setup.batch is None:
        if with_values:
            require_host_memory(models)  # the batch alone may be too much
    elif training.loss is Loss.MSE and TARGET in setup.batch and setup.batch[TARGET].dtype.kind in "iu":
        raise InputError(
            f"{TARGET!r} holds integers, but the mse loss takes floats in the output's shape and dtype; "
            "if they are classes, use --loss cross-entropy"
        )
    first = dealt(setup.batch)
    if later is None:
        return first
    numbered, queues = enumerate(later, 2), [deque[Feed]() for _ in models]

    def following(rank: int) -> Feed:
        """Whichever rank's host first asks for a step's batch reads it for all."""
        if not queues[rank]:
            number, batch = next(numbered)
            try:
                feeds = dealt(setup.prepared(batch))
            except InputError as error:
                raise InputError(f"in batch {number}, {error}") from None
            for queue, feed in zip(queues, feeds, strict=True):
                queue.append(feed)
        return queues[rank].popleft()

    return [replace(feed, later=partial(following, rank)) for rank, feed in enumerate(first)]
