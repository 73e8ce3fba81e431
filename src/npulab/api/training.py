"""`npulab.train`."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias, Unpack, cast

import numpy as np

from npulab.api.batches import Axes, Batch, Sharing, part_of
from npulab.api.calls import simulating
from npulab.api.options import Options, choose, read_options
from npulab.api.runs import Run
from npulab.api.simulating import Inputs, RunOptions, arrays_of, only, simulate_and_check
from npulab.api.sources import ModelLike, as_list, require_inputs, respelt
from npulab.api.stopwatch import Stopwatch
from npulab.api.trainees import Trainee, open_trainees
from npulab.compiler.build import build
from npulab.compiler.model import Model
from npulab.compiler.ops.training import IGNORED_CLASS
from npulab.compiler.options import BuildOptions, ConstantLifetime
from npulab.compiler.training.options import DEFAULT_LEARNING_RATES, Loss, Optimizer, TrainingOptions
from npulab.compiler.training.precision import loss_scales, options_for_each
from npulab.compiler.training.replicas import with_replicas
from npulab.compiler.training.step import LOSS, TARGET, trained_in, training_steps
from npulab.compiler.training.trainable import Trainable
from npulab.profiling.run.summary import Summary
from npulab.runtime.feeds import Feed
from npulab.runtime.inputs import bind, made_up
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import LoadedModel, Runtime, require_ranks
from npulab.simulator.engine.conditions import Conditions, input_interval
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Group
from npulab.simulator.program.tensors import Array

Groups: TypeAlias = Sequence[Sequence[int]]


@simulating
def train(
    model: ModelLike | Sequence[ModelLike],
    inputs: Inputs | None = None,
    *,
    ranks: int | None = None,
    loss: str = "mse",
    optimizer: str = "sgd",
    lr: float | None = None,
    bucket_mb: float = 25,
    loss_scale: float | None = None,
    freeze: Sequence[str] = (),
    input_rate: float | None = None,
    data_parallel: Groups | None = None,
    replicas: Mapping[str, Groups] | None = None,
    runtime: Runtime | None = None,
    steps: int = 1,
    timing_only: bool = False,
    seed: int = 0,
    jitter: int | None = None,
    faults: Sequence[str] = (),
    **options: Unpack[Options],
) -> Run:
    """Train on `inputs`: the global batch with a `target`, which is split evenly over the ranks.

    `model` may be a list with a graph for each rank. `data_parallel` then lists the groups of ranks that hold the same
    parameters; by default those that run the same model do. `replicas` gives other groups for the parameters whose
    names match its keys. With a `runtime`, the trained variables stay there for later models and calls.
    `loss_scale` keeps float16 gradients from underflowing; by default it is chosen in `fp16` and `mixed`, and else 1.
    """
    conditions = Conditions(jitter, input_interval_ns=input_interval(input_rate))
    how = RunOptions(steps, timing_only, seed, conditions, as_list(faults))
    request, watch = read_options(options), Stopwatch()
    with watch.phase("load", "reading the model"):
        given, listed = None if inputs is None else arrays_of(inputs), as_list(model)
        if ranks is None:
            ranks = len(runtime.chips if runtime else listed)
        trainees = _for_each_rank(open_trainees(listed, given, request), ranks)
        given = given and respelt(given, trainees)
        require_inputs(trainees, given or {}, respelt(request.shapes, trainees), also=[TARGET])
    device = runtime.device if runtime and not request.named_device else request.device
    building = request.build_options(BuildOptions(constants=ConstantLifetime.RUNTIME))
    method = choose(Optimizer, "the optimizer", optimizer)
    training = TrainingOptions(
        ranks=len(trainees),
        loss=choose(Loss, "the loss", loss),
        optimizer=method,
        lr=DEFAULT_LEARNING_RATES[method] if lr is None else lr,
        bucket_mb=bucket_mb,
        data_parallel=_as_groups(data_parallel or _by_model(trainees)),
        frozen=tuple(as_list(freeze)),
        replicas={pattern: _as_groups(groups) for pattern, groups in (replicas or {}).items()},
        precision=building.precision,
        loss_scale=loss_scale,
        counted_share=_counted_share(given or {}),
    )

    with watch.phase("compile", "compiling the training step"):
        axes = {
            each: Sharing(each, given or {}, training.shards, training.loss).batch_axes(with_values=not timing_only)
            for each in (dict.fromkeys(trainees) if given else ())
        }
        trainables = _trainables(trainees, given or {}, axes, training, steps)
        for each in trainables if given and not timing_only else ():  # other runs serve only for their times
            each.require_whole()
        training = with_replicas(trainables, training, with_values=not timing_only)
    scales = loss_scales([each.graph for each in trainables], training)
    for scale in scales:
        with watch.phase("compile", "compiling the training step"):
            models, trained = _compile(trainables, replace(training, loss_scale=scale), device, building)
        if given is None:
            feeds = [Feed(model) for model in models] if timing_only else _made_up_feeds(models, training, seed)
        else:
            feeds = _feeds(models, given, [axes.get(each, {}) for each in trainees], training)
        own = runtime or Runtime(device, len(models))
        roll_back = own.checkpoint() if scale != scales[-1] and not timing_only else None
        run = _simulate(partial(_load, own, models, is_shared=bool(runtime)), feeds, how, watch)
        if not (roll_back and _gradients_overflowed(run.summary)):
            break
        roll_back()
    own.steps_trained += 0 if timing_only else steps
    weights = [] if timing_only else [_weights(each, own.variables(rank)) for rank, each in enumerate(trainables)]
    scaled = {} if scale is None else {"loss_scale": scale}
    return replace(run, summary=cast(Summary, {**run.summary, "trained": trained, **scaled}), rank_weights=weights)


def _compile(
    trainables: Sequence[Trainable], training: TrainingOptions, device: Device, building: BuildOptions
) -> tuple[list[Model], list[str]]:
    """Each rank's step, and the names of the parameters that any of them updates."""
    step_of = training_steps(trainables, training)
    options_of = options_for_each(step_of.values(), building)
    built = {each: build(step, device, options_of[step]) for each, step in step_of.items()}
    return [built[each] for each in trainables], trained_in(step_of.values())


def _load(runtime: Runtime, models: Sequence[Model], ranks: Sequence[int], *, is_shared: bool) -> LoadedModel:
    return runtime.load(models) if is_shared else runtime.load_on(ranks, models)


def _gradients_overflowed(summary: Summary) -> bool:
    """If the first loss is not finite, the forward pass is to blame, and no scale helps."""
    return "overflows" in summary and "not_finite" in summary and summary["loss"][0] is not None


def _for_each_rank(trainees: list[Trainee], ranks: int) -> list[Trainee]:
    require_ranks(ranks)
    if len(trainees) not in (1, ranks):
        raise InputError(f"{ranks} ranks need one model, or one each; got {len(trainees)}")
    return trainees * (ranks // len(trainees))


def _by_model(trainees: Sequence[Trainee]) -> Groups:
    groups: defaultdict[Trainee, list[int]] = defaultdict(list)
    for rank, trainee in enumerate(trainees):
        groups[trainee].append(rank)
    return list(groups.values())


def _as_groups(groups: Groups) -> tuple[Group, ...]:
    try:
        return tuple(tuple(map(int, group)) for group in groups)
    except (TypeError, ValueError):
        raise InputError(f"groups are lists of ranks, as in [[0, 1], [2, 3]]; got {groups!r}") from None


def _counted_share(batch: Batch) -> float:
    """The loss is the mean over the targets that count in the whole batch, however they fall among the ranks."""
    if (target := batch.get(TARGET)) is None or target.dtype.kind != "i" or not target.size:
        return 1
    if not (counted := int(np.count_nonzero(target != IGNORED_CLASS))):
        raise InputError(f"every {TARGET} is {IGNORED_CLASS}, which the loss leaves out, so there is nothing to learn")
    return counted / target.size


def _trainables(
    trainees: Sequence[Trainee], batch: Batch, axes: Mapping[Trainee, Axes], training: TrainingOptions, steps: int
) -> list[Trainable]:
    """Each rank's model, for its part of the batch. Ranks that were given the same model share it."""
    found = {}
    for trainee in dict.fromkeys(trainees):
        part = part_of(batch, axes.get(trainee, {}), 0, training.shards)
        shapes = {name: array.shape for name, array in part.items() if name != TARGET}
        found[trainee] = trainee.trainable(shapes, training.frozen, steps)
    return [found[trainee] for trainee in trainees]


def _made_up_feeds(models: Sequence[Model], training: TrainingOptions, seed: int) -> list[Feed]:
    require_host_memory(models)  # the batch alone may be too much
    batch = made_up([port for model in dict.fromkeys(models) for port in model.inputs], seed, training.shards)
    axes = {name: 0 if array.ndim else None for name, array in batch.items()}
    return [replace(feed, made_up=tuple(feed.values)) for feed in _feeds(models, batch, [axes] * len(models), training)]


def _feeds(models: Sequence[Model], batch: Batch, axes: Sequence[Axes], training: TrainingOptions) -> list[Feed]:
    """Each rank's part of the global batch."""
    if training.loss is Loss.MSE and TARGET in batch and batch[TARGET].dtype.kind in "iu":
        raise InputError(
            f"{TARGET!r} holds integers, but the mse loss takes floats in the output's shape and dtype; "
            "if they are classes, use --loss cross-entropy"
        )
    position = {rank: index for group in training.data_parallel for index, rank in enumerate(group)}
    feeds = []
    for rank, model in enumerate(models):
        part = part_of(batch, only((port.name for port in model.inputs), axes[rank]), position[rank], training.shards)
        feeds.append(Feed(model, bind(model.inputs, part)))
    return feeds


def _weights(model: Trainable, variables: Batch) -> dict[str, Array]:
    values = only(dict.fromkeys(model.weights.values()), variables)
    return {name: values[variable] for name, variable in model.weights.items() if variable in values}


def _simulate(
    load: Callable[[Sequence[int]], LoadedModel], feeds: Sequence[Feed], how: RunOptions, watch: Stopwatch
) -> Run:
    """A step's loss is the mean over the ranks that take one, or None if it is not finite, which JSON cannot hold."""
    losses: defaultdict[int, list[float]] = defaultdict(list)

    def note_loss(step: int, outputs: Batch) -> None:
        if LOSS in outputs:
            losses[step].append(float(outputs[LOSS]))

    run = simulate_and_check(load, feeds, how, watch, note_loss)
    # Ranks end a step in any order, which must not change how the mean rounds.
    means = (sum(sorted(each)) / len(each) for each in losses.values())
    summary = run.summary | {"loss": [mean if math.isfinite(mean) else None for mean in means]}
    return Run(summary, run.trace)
