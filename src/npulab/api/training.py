"""`npulab.train`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, Unpack

from npulab.api.calls import simulating
from npulab.api.options import Options, Request, choose, read_options
from npulab.api.simulating import Inputs, RunOptions, arrays_of, only, simulate_and_check
from npulab.api.sources import (
    ModelLike,
    Source,
    as_list,
    open_each,
    require_inputs,
    respelt,
    shaped_by,
    static_graph,
    traced_with,
)
from npulab.api.stopwatch import Stopwatch
from npulab.compiler.build import build
from npulab.compiler.frontend.onnx import OnnxSource, declared_inputs
from npulab.compiler.frontend.pytorch import is_module
from npulab.compiler.graph import Graph
from npulab.compiler.model import Model
from npulab.compiler.options import BuildOptions, ConstantLifetime
from npulab.compiler.training.options import DEFAULT_LEARNING_RATES, Loss, Optimizer, TrainingOptions
from npulab.compiler.training.parameters import find_weights
from npulab.compiler.training.precision import options_for_each
from npulab.compiler.training.step import LOSS, TARGET, trained_in, training_steps
from npulab.profiling.run import Run
from npulab.runtime.feeds import Feed
from npulab.runtime.inputs import bind, made_up, shard
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import LoadedModel, Runtime, require_ranks
from npulab.simulator.conditions import Conditions, input_interval
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import Group
from npulab.simulator.tensors import Array

Groups: TypeAlias = Sequence[Sequence[int]]
Batch: TypeAlias = Mapping[str, Array]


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
    """Train on `inputs`: the global batch with a `target`, which is split along axis 0 over the ranks.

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
        example = _own_part(given, listed, ranks, data_parallel)
        sources = _for_each_rank(open_each(listed, traced_with(example, listed, request)), ranks)
        given = given and respelt(given, sources)
    device = runtime.device if runtime and not request.named_device else request.device
    building = request.build_options(BuildOptions(constants=ConstantLifetime.RUNTIME))
    method = choose(Optimizer, "the optimizer", optimizer)
    training = TrainingOptions(
        ranks=len(sources),
        loss=choose(Loss, "the loss", loss),
        optimizer=method,
        lr=DEFAULT_LEARNING_RATES[method] if lr is None else lr,
        bucket_mb=bucket_mb,
        data_parallel=_as_groups(data_parallel or _by_source(sources)),
        frozen=tuple(as_list(freeze)),
        replicas={pattern: _as_groups(groups) for pattern, groups in (replicas or {}).items()},
        precision=building.precision,
        loss_scale=loss_scale,
    )

    with watch.phase("compile", "compiling the training step"):
        graphs = _graphs(sources, given or {}, training.shards, request)
        step_of = training_steps(graphs, replace(training, frozen=(*training.frozen, *_never_trained(sources, graphs))))
        options_of = options_for_each(step_of.values(), building)
        built = {graph: build(step, device, options_of[step]) for graph, step in step_of.items()}
    models = [built[graph] for graph in graphs]
    parts = [] if timing_only and given is None else _inputs(models, given, training, seed)
    feeds = [Feed(model, parts[rank] if parts else {}) for rank, model in enumerate(models)]
    if given is None:
        feeds = [replace(feed, made_up=tuple(feed.values)) for feed in feeds]
    own = runtime or Runtime(device, len(models))
    run = _simulate(lambda ranks: own.load(models) if runtime else own.load_on(ranks, models), feeds, how, watch)
    names = {graph: find_weights(graph).names for graph in step_of}
    weights = [] if timing_only else [only(names[graph], own.variables(rank)) for rank, graph in enumerate(graphs)]
    return replace(run, summary=run.summary | {"trained": trained_in(step_of.values())}, rank_weights=weights)


def _own_part(batch: Batch | None, models: Sequence[ModelLike], ranks: int, groups: Groups | None) -> Batch | None:
    """The inputs of the first rank, if a module needs them to be traced."""
    if batch is None or not any(map(is_module, models)):
        return None
    require_ranks(ranks)
    alike = ranks if len(models) == 1 else sum(each is models[0] for each in models)
    inputs = {name: array for name, array in batch.items() if name != TARGET}
    return shard(inputs, 0, len(_as_groups(groups)[0]) if groups else alike)


def _for_each_rank(opened: Sequence[Source | Model], ranks: int) -> list[Source]:
    sources = [source for source in opened if not isinstance(source, Model)]
    if len(sources) < len(opened):
        raise InputError("a compiled model holds no graph to take gradients of; train its source model")
    require_ranks(ranks)
    if len(sources) not in (1, ranks):
        raise InputError(f"{ranks} ranks need one model, or one each; got {len(sources)}")
    return sources * (ranks // len(sources))


def _never_trained(sources: Sequence[Source], graphs: Sequence[Graph]) -> Iterator[str]:
    for source, graph in dict(zip(sources, graphs, strict=True)).items():
        if isinstance(source, OnnxSource) and source.frozen:
            yield from (name for name in find_weights(graph).parameters if name in source.frozen)


def _by_source(sources: Sequence[Source]) -> Groups:
    groups: defaultdict[Source, list[int]] = defaultdict(list)
    for rank, source in enumerate(sources):
        groups[source].append(rank)
    return list(groups.values())


def _as_groups(groups: Groups) -> tuple[Group, ...]:
    try:
        return tuple(tuple(map(int, group)) for group in groups)
    except (TypeError, ValueError):
        raise InputError(f"groups are lists of ranks, as in [[0, 1], [2, 3]]; got {groups!r}") from None


def _graphs(sources: Sequence[Source], batch: Batch, shards: int, request: Request) -> list[Graph]:
    """Each rank's graph, for its part of the batch. Ranks that share a source share a graph."""
    part, graphs = shard(batch, 0, shards), {}
    require_inputs(sources, part, respelt(request.shapes, sources), also=[TARGET])
    for source in dict.fromkeys(sources):
        _require_whole_batch(source, batch, shards)
        graphs[source] = static_graph(source, shaped_by(part, source, request), "training")
    return [graphs[source] for source in sources]


def _require_whole_batch(source: Source, batch: Batch, shards: int) -> None:
    """A model that was exported with a fixed batch takes that many rows on every rank."""
    for declared in declared_inputs(source.model.graph) if isinstance(source, OnnxSource) else ():
        rows, given = (declared.dims or [None])[0], batch.get(declared.name)
        if shards > 1 and isinstance(rows, int) and given is not None and given.shape[:1] != (rows * shards,):
            raise InputError(
                f"input {declared.name!r} is {declared} on each of {shards} ranks, so the global batch needs "
                f"{rows * shards} rows; got the shape {list(given.shape)}"
            )


def _inputs(models: Sequence[Model], batch: Batch | None, training: TrainingOptions, seed: int) -> list[Batch]:
    """Each rank's part of the global batch, which is made up if there is none."""
    if batch is None:
        require_host_memory(models)  # the batch alone may be too much
        batch = made_up([port for model in dict.fromkeys(models) for port in model.inputs], seed, training.shards)
    elif training.loss is Loss.MSE and TARGET in batch and batch[TARGET].dtype.kind in "iu":
        raise InputError(
            f"{TARGET!r} holds integers, but the mse loss takes floats in the output's shape and dtype; "
            "if they are classes, use --loss cross-entropy"
        )
    parts = [shard(batch, index, training.shards) for index in range(training.shards)]
    part_of = {rank: part for group in training.data_parallel for rank, part in zip(group, parts, strict=True)}
    return [
        bind(model.inputs, only((port.name for port in model.inputs), part_of[rank]))
        for rank, model in enumerate(models)
    ]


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
