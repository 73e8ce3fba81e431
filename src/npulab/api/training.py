"""`npulab.train`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Unpack, cast

import numpy as np

from npulab.api.batches import Axes, BatchSplitter, part_of
from npulab.api.calls import simulating
from npulab.api.options import Request, read_options
from npulab.api.runs import Run
from npulab.api.simulating import Arrays, Inputs, arrays_of, only, simulate_and_check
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
from npulab.options import Groups, RunGroup, TrainingGroup, TrainOptions
from npulab.profiling.run.summary import Summary
from npulab.runtime.feeds import Feed
from npulab.runtime.inputs import bind, made_up
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import LoadedModel, Runtime, require_ranks
from npulab.simulator.engine.conditions import Conditions, input_interval
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tensors import Array


@dataclass(frozen=True)
class _Setup:
    """A training job, settled but for its loss scale. `trainables` and `axes` have an entry for each rank."""

    trainables: Sequence[Trainable]
    axes: Sequence[Axes]
    batch: Arrays | None
    training: TrainingOptions
    building: BuildOptions
    device: Device


@simulating(TrainingGroup, RunGroup)
def train(model: ModelLike | Sequence[ModelLike], inputs: Inputs | None = None, **options: Unpack[TrainOptions]) -> Run:
    """Train on `inputs`: the global batch with a `target`, which is split evenly over the ranks.

    A module's inputs go by the names of `forward`'s parameters. It stays as it is; the result is in `Run.weights`.
    `model` may be a list with a graph for each rank. `data_parallel` then lists the groups of ranks that hold the same
    parameters; by default those that run the same model do. `replicas` gives other groups for the parameters whose
    names match its keys. With a `runtime`, the trained variables stay there for later models and calls.
    `loss_scale` keeps float16 gradients from underflowing; by default it is chosen in `fp16` and `mixed`, and else 1.
    """
    conditions = Conditions(options["jitter"], input_interval_ns=input_interval(options["input_rate"]))
    request, watch = read_options(options, TrainOptions), Stopwatch()
    request.require_unquantized("is for inference, and train cannot take it")
    trainees, batch = _open(as_list(model), inputs, request, options, watch)
    setup = _distribute(trainees, batch, request, options, watch)
    scales = loss_scales([each.graph for each in setup.trainables], setup.training)
    for scale in scales:  # until the gradients do not overflow
        models, trained = _compile(setup, scale, watch)
        feeds = _feeds(models, setup, options)
        runtime = options["runtime"] or Runtime(setup.device, len(models))
        roll_back = runtime.checkpoint() if scale != scales[-1] and not options["timing_only"] else None
        run = _simulate(runtime, feeds, options, conditions, watch)
        if not (roll_back and _gradients_overflowed(run.summary)):
            break
        roll_back()
    runtime.steps_trained += 0 if options["timing_only"] else options["steps"]
    return _with_results(run, trained, scale, [] if options["timing_only"] else setup.trainables, runtime)


def _open(
    models: Sequence[ModelLike], inputs: Inputs | None, request: Request, options: TrainOptions, watch: Stopwatch
) -> tuple[list[Trainee], Arrays | None]:
    """Each rank's model, and the global batch."""
    with watch.phase("load", "reading the model"):
        batch, runtime = None if inputs is None else arrays_of(inputs), options["runtime"]
        ranks = options["ranks"] or len(runtime.chips if runtime else models)
        trainees = _for_each_rank(open_trainees(models, batch, request), ranks)
        batch = batch and respelt(batch, trainees)
        require_inputs(trainees, batch or {}, respelt(request.shapes, trainees), also=[TARGET])
    return trainees, batch


def _distribute(
    trainees: Sequence[Trainee], batch: Arrays | None, request: Request, options: TrainOptions, watch: Stopwatch
) -> _Setup:
    """Find each rank's part of the batch, its graph for that part, and the ranks that hold each parameter."""
    given, runtime, with_values = batch or {}, options["runtime"], not options["timing_only"]
    device = runtime.device if runtime and "device" not in request.choices else request.device
    building = request.build_options(constants=ConstantLifetime.RUNTIME)
    training = _training_options(trainees, given, building, options)
    with watch.phase("compile", "compiling the training step"):
        axes = {
            each: BatchSplitter(each, given, training.shards, training.loss).batch_axes(with_values=with_values)
            for each in (dict.fromkeys(trainees) if given else ())
        }
        trainables = _trainables(trainees, given, axes, training, is_repeated=options["steps"] > 1 or bool(runtime))
        for each in trainables if given and with_values else ():  # other runs serve only for their times
            each.require_whole()
        training = with_replicas(trainables, training, with_values=with_values)
    return _Setup(trainables, [axes.get(each, {}) for each in trainees], batch, training, building, device)


def _training_options(
    trainees: Sequence[Trainee], batch: Arrays, building: BuildOptions, options: TrainingGroup
) -> TrainingOptions:
    optimizer = Optimizer(options["optimizer"])
    return TrainingOptions(
        ranks=len(trainees),
        loss=Loss(options["loss"]),
        optimizer=optimizer,
        lr=DEFAULT_LEARNING_RATES[optimizer] if options["lr"] is None else options["lr"],
        bucket_mb=options["bucket_mb"],
        data_parallel=tuple(map(tuple, options["data_parallel"] or _by_model(trainees))),
        frozen=tuple(options["freeze"]),
        replicas={pattern: tuple(map(tuple, groups)) for pattern, groups in (options["replicas"] or {}).items()},
        precision=building.precision,
        loss_scale=options["loss_scale"],
        counted_share=_counted_share(batch),
    )


def _compile(setup: _Setup, scale: float | None, watch: Stopwatch) -> tuple[list[Model], list[str]]:
    """Each rank's step, and the names of the parameters that any of them updates."""
    with watch.phase("compile", "compiling the training step"):
        step_of = training_steps(setup.trainables, replace(setup.training, loss_scale=scale))
        options_of = options_for_each(step_of.values(), setup.building)
        built = {each: build(step, setup.device, options_of[step]) for each, step in step_of.items()}
        return [built[each] for each in setup.trainables], trained_in(step_of.values())


def _gradients_overflowed(summary: Summary) -> bool:
    """Whether a smaller scale may help. If the first loss is not finite, the forward pass is to blame."""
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


def _counted_share(batch: Arrays) -> float:
    """The share of the whole batch's targets that the loss averages over, however they fall among the ranks."""
    if (target := batch.get(TARGET)) is None or target.dtype.kind != "i" or not target.size:
        return 1
    if not (counted := int(np.count_nonzero(target != IGNORED_CLASS))):
        raise InputError(f"every {TARGET} is {IGNORED_CLASS}, which the loss leaves out, so there is nothing to learn")
    return counted / target.size


def _trainables(
    trainees: Sequence[Trainee],
    batch: Arrays,
    axes: Mapping[Trainee, Axes],
    training: TrainingOptions,
    *,
    is_repeated: bool,
) -> list[Trainable]:
    """Each rank's model, for its part of the batch. Ranks that were given the same model share it."""
    found = {}
    for trainee in dict.fromkeys(trainees):
        part = part_of(batch, axes.get(trainee, {}), 0, training.shards)
        shapes = {name: array.shape for name, array in part.items() if name != TARGET}
        found[trainee] = trainee.trainable(shapes, training.frozen, is_repeated=is_repeated)
    return [found[trainee] for trainee in trainees]


def _feeds(models: Sequence[Model], setup: _Setup, options: RunGroup) -> list[Feed]:
    if setup.batch is not None:
        return _parts(models, setup.batch, setup.axes, setup.training)
    if options["timing_only"]:
        return [Feed(model) for model in models]
    require_host_memory(models)  # the batch alone may be too much
    ports = [port for model in dict.fromkeys(models) for port in model.inputs]
    batch = made_up(ports, options["seed"], setup.training.shards)
    axes = [{name: 0 if array.ndim else None for name, array in batch.items()}] * len(models)
    return [replace(feed, made_up=tuple(feed.values)) for feed in _parts(models, batch, axes, setup.training)]


def _parts(models: Sequence[Model], batch: Arrays, axes: Sequence[Axes], training: TrainingOptions) -> list[Feed]:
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


def _with_results(
    run: Run, trained: Sequence[str], scale: float | None, trainables: Sequence[Trainable], runtime: Runtime
) -> Run:
    """`run`, with what was trained, the loss scale that held, and the weights of `trainables`."""
    weights = [_weights(each, runtime.variables(rank)) for rank, each in enumerate(trainables)]
    scaled = {} if scale is None else {"loss_scale": scale}
    return replace(run, summary=cast(Summary, {**run.summary, "trained": trained, **scaled}), rank_weights=weights)


def _weights(model: Trainable, variables: Arrays) -> dict[str, Array]:
    values = only(dict.fromkeys(model.weights.values()), variables)
    return {name: values[variable] for name, variable in model.weights.items() if variable in values}


def _simulate(
    runtime: Runtime, feeds: Sequence[Feed], options: TrainOptions, conditions: Conditions, watch: Stopwatch
) -> Run:
    """Run the steps. Each one's loss is the mean over the ranks, or None if it is not finite, as JSON needs."""
    losses: defaultdict[int, list[float]] = defaultdict(list)

    def load(ranks: Sequence[int]) -> LoadedModel:
        models = [feed.model for feed in feeds]
        return runtime.load(models) if options["runtime"] else runtime.load_on(ranks, models)

    def note_loss(step: int, outputs: Arrays) -> None:
        if LOSS in outputs:
            losses[step].append(float(outputs[LOSS]))

    run = simulate_and_check(load, feeds, options, conditions, watch, note_loss)
    # Ranks end a step in any order, which must not change how the mean rounds.
    means = (sum(sorted(each)) / len(each) for each in losses.values())
    summary = run.summary | {"loss": [mean if math.isfinite(mean) else None for mean in means]}
    return Run(summary, run.trace)
