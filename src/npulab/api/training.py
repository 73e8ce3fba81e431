"""`npulab.train`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from npulab.api.options import CompileOptions, build_options, choose, device_of, outputs_of, require_known, shapes_of
from npulab.api.running import Inputs, RunOptions, arrays_of, only, simulate_and_check
from npulab.api.sources import ModelLike, Source, as_list, graph_of, input_names, open_each
from npulab.api.stopwatch import Stopwatch
from npulab.compiler.build import build
from npulab.compiler.frontend.signature import require_known_names
from npulab.compiler.model import Model
from npulab.compiler.ops.collectives import require_groups
from npulab.compiler.options import BuildOptions, ConstantLifetime
from npulab.compiler.training.options import DEFAULT_LEARNING_RATES, Loss, Optimizer, TrainingOptions
from npulab.compiler.training.parameters import find_weights, require_matches
from npulab.compiler.training.step import LOSS, TARGET, training_step
from npulab.profiling.run import Run
from npulab.runtime.inputs import bind, made_up, shard
from npulab.runtime.runtime import Runtime, require_ranks
from npulab.simulator.conditions import Conditions
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import Group
from npulab.simulator.tensors import Array
from npulab.simulator.units import MIB

Groups = Sequence[Sequence[int]]


def train(
    model: ModelLike | Sequence[ModelLike],
    batch: Inputs | None = None,
    *,
    ranks: int | None = None,
    loss: str = "mse",
    optimizer: str = "sgd",
    lr: float | None = None,
    bucket_mb: float = 25,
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
    **options: Unpack[CompileOptions],
) -> Run:
    """Train on `batch`, which holds the model's inputs and a `target`, and is split along axis 0 over the ranks.

    `model` may be a list with a graph for each rank. `data_parallel` then lists the groups of ranks that hold the same
    parameters; by default those that run the same model do. `replicas` gives other groups for the parameters whose
    names match its keys. With a `runtime`, the trained variables stay there for later models and calls.
    """
    require_known(options)
    conditions = Conditions(
        jitter, input_interval_ns=round(1e9 / _positive("the input rate", input_rate)) if input_rate is not None else 0
    )
    how, watch = RunOptions(steps, timing_only, seed, conditions, as_list(faults)), Stopwatch()
    with watch.phase("load", "reading the model"):
        sources = _one_for_each_rank(model, ranks, runtime)
        given = None if batch is None else arrays_of(batch)
    groups = _partition(data_parallel or _by_source(sources), len(sources), "data_parallel")
    shards, shard_of = len(groups[0]), {rank: index for group in groups for index, rank in enumerate(group)}
    shapes = {name: array.shape for name, array in shard(given or {}, 0, shards).items()} | shapes_of(options)
    require_known_names(shapes, dict.fromkeys([*(name for source in sources for name in input_names(source)), TARGET]))
    device = device_of(options, runtime.device if runtime else "910B2")
    chosen = build_options(options, BuildOptions(constants=ConstantLifetime.RUNTIME))

    with watch.phase("compile", "compiling the training step"):
        graphs = {
            source: graph_of(source, only(input_names(source), shapes), outputs_of(options))
            for source in dict.fromkeys(sources)
        }
        weights = {source: find_weights(graph) for source, graph in graphs.items()}
        method = choose(Optimizer, "the optimizer", optimizer)
        training = TrainingOptions(
            loss=choose(Loss, "the loss", loss),
            optimizer=method,
            lr=DEFAULT_LEARNING_RATES[method] if lr is None else _positive("the learning rate", lr, zero=True),
            bucket_bytes=round(_positive("the bucket size", bucket_mb, zero=True) * MIB),
            data_parallel=groups,
            losses=max(1, sum(bool(graphs[source].outputs) for source in sources)),
            frozen=tuple(as_list(freeze)),
            replicas=tuple((pattern, _partition(held, len(sources))) for pattern, held in (replicas or {}).items()),
        )
        require_matches(
            [*training.frozen, *(replicas or ())], [name for found in weights.values() for name in found.parameters]
        )
        built = {
            source: build(training_step(graph, weights[source], training), device, chosen)
            for source, graph in graphs.items()
        }
    models = [built[source] for source in sources]

    def inputs_of(rank: int) -> Mapping[str, Array]:
        ports = models[rank].inputs
        whole = made_up(ports, seed, shards) if given is None else only((port.name for port in ports), given)
        return bind(ports, shard(whole, shard_of[rank], shards))

    bound = [inputs_of(rank) for rank in range(len(models))] if given is not None or not timing_only else []
    losses: list[list[float]] = [[] for _ in range(steps)]
    runtime = runtime or Runtime(device, len(models))
    with runtime.load(models) as loaded:
        run = simulate_and_check(
            loaded,
            bound,
            how,
            watch,
            lambda step, outputs: losses[step].extend(map(float, only([LOSS], outputs).values())),
        )
    means = [math.fsum(each) / len(each) if all(map(math.isfinite, each)) else None for each in losses if each]
    run.summary["loss"] = means
    first = weights[sources[0]]
    trained = {} if timing_only else only((*first.parameters, *first.statistics), runtime.variables())
    return replace(run, weights=trained, rank_outputs=())


def _one_for_each_rank(
    model: ModelLike | Sequence[ModelLike], ranks: int | None, runtime: Runtime | None
) -> list[Source]:
    opened = open_each(as_list(model))
    sources = [source for source in opened if not isinstance(source, Model)]
    if len(sources) < len(opened):
        raise InputError("a compiled model holds no graph to take gradients of; train its source model")
    count = ranks if ranks is not None else len(runtime.chips) if runtime else len(sources)
    require_ranks(count)
    if len(sources) not in (1, count):
        raise InputError(f"{count} ranks need one model, or one each; got {len(sources)}")
    return sources * (count // len(sources))


def _by_source(sources: Sequence[Source]) -> Groups:
    groups: dict[Source, list[int]] = {}
    for rank, source in enumerate(sources):
        groups.setdefault(source, []).append(rank)
    return list(groups.values())


def _partition(groups: Groups, ranks: int, must_cover: str = "") -> tuple[Group, ...]:
    partition = tuple(map(tuple, groups))
    require_groups(partition)
    members = {rank for group in partition for rank in group}
    if max(members) >= ranks or (must_cover and len(members) < ranks):
        raise InputError(f"the groups {[list(group) for group in partition]} do not fit ranks 0 to {ranks - 1}")
    return partition


def _positive(what: str, number: float, *, zero: bool = False) -> float:
    if not (0 if zero else 1e-6) <= number < 1e12:
        raise InputError(f"{what} must be a {'number of at least 0' if zero else 'positive number'}, got {number}")
    return number
