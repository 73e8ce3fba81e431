"""`npulab.run`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from os import PathLike
from typing import Any, TypeAlias, TypeVar, Unpack

from npulab.api.compiling import compile_source, require_pass
from npulab.api.options import CompileOptions, heeding_allow_tensorflow, require_known, shapes_of
from npulab.api.sources import ModelLike, Source, as_list, input_names, inputs_of, open_each, respelt, traced_with
from npulab.api.stopwatch import Stopwatch, progress
from npulab.compiler.frontend.pytorch import is_module
from npulab.compiler.frontend.shapes import fixed
from npulab.compiler.frontend.signature import require_known_names
from npulab.compiler.model import Model
from npulab.compiler.options import GearKind
from npulab.profiling.calibration.trust import trust_in
from npulab.profiling.checker import check_trace
from npulab.profiling.models import check_models
from npulab.profiling.run import Run
from npulab.profiling.summary import declared_by, not_finite, shapes_run, summarize
from npulab.runtime.execution import MAX_STEPS, execute
from npulab.runtime.feeds import Feed, feed_for
from npulab.runtime.inputs import as_arrays, read_inputs
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import LoadedModel, Runtime
from npulab.simulator.conditions import MAX_TRIPS, Conditions, read_assumptions, with_faults
from npulab.simulator.errors import InputError
from npulab.simulator.symmetry import stand_ins
from npulab.simulator.tasks import Collective, Record, Signal
from npulab.simulator.tensors import Array

T = TypeVar("T")
Inputs: TypeAlias = Mapping[str, Any] | str | PathLike[str]
Arrays: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class RunOptions:
    steps: int
    timing_only: bool
    seed: int
    conditions: Conditions
    faults: Sequence[str]

    def __post_init__(self) -> None:
        if not 1 <= self.steps <= MAX_STEPS:
            raise InputError(f"steps must lie between 1 and {MAX_STEPS:,}, got {self.steps}")
        if self.seed < 0:
            raise InputError(f"the seed must not be negative, got {self.seed}")
        if self.conditions.max_trips < 1:
            raise InputError(f"max_trips must be at least 1, got {self.conditions.max_trips}")
        if self.conditions.assumed and not self.timing_only:
            raise InputError("a full run computes every value, so --assume applies only with --timing-only")


@heeding_allow_tensorflow
def run(
    model: ModelLike | Sequence[ModelLike] | LoadedModel,
    inputs: Inputs | Sequence[Inputs] | None = None,
    *,
    steps: int = 1,
    timing_only: bool = False,
    seed: int = 0,
    jitter: int | None = None,
    faults: Sequence[str] = (),
    max_trips: int = MAX_TRIPS,
    assume: Mapping[str, Any] | Sequence[str] | str = (),
    **options: Unpack[CompileOptions],
) -> Run:
    """Compile `model` if need be, simulate it and check the trace. What the check finds is in `summary["violations"]`.

    `inputs` maps names to arrays, or is an `.npz` file; without it, valid ones are made up from `seed`. For several
    ranks, `model` and `inputs` may each be a list with an entry for each rank.

    A loop stops the run after `max_trips` trips. `assume` gives a timing-only run, by name, the values of tensors that
    steer a branch, a loop or a shape.
    """
    require_known(options)
    conditions = Conditions(jitter, max_trips=max_trips, assumed=read_assumptions(assume))
    how, watch = RunOptions(steps, timing_only, seed, conditions, as_list(faults)), Stopwatch()
    with watch.phase("load", "reading the model"):
        listed = model.models if isinstance(model, LoadedModel) else as_list(model)
        first = next(iter(as_list(inputs)), None) if any(map(is_module, listed)) else None
        sources = open_each(
            listed,
            traced_with(None if first is None else arrays_of(first), listed, options),
            verify_weights=not timing_only,
        )
        others = [each.name for source in dict.fromkeys(sources) for each in inputs_of(source) if each.dtype is None]
        given = [] if inputs is None else [respelt(arrays_of(each, others), sources) for each in as_list(inputs)]
    if len(sources) == 1 and not isinstance(model, LoadedModel):
        sources *= max(1, len(given))
    models = _compile_each(sources, _one_for_each_rank(given, len(sources)), options, watch)
    if len(models) == 1:
        models *= models[0].ranks

    if not (given or timing_only):
        require_host_memory(models)  # the inputs alone may be too much
    asked = respelt(shapes_of(options), sources)
    shapes = {name: sizes for name, shape in asked.items() if (sizes := fixed(shape)) is not None}
    shapes |= {name: lent.type.shape for name, lent in model.buffers.items()} if isinstance(model, LoadedModel) else {}
    feeds = [
        feed_for(each, own if given else None, shapes, None if timing_only else seed + rank)
        for rank, (each, own) in enumerate(zip(models, _one_for_each_rank(given, len(models)), strict=True))
    ]
    if isinstance(model, LoadedModel):
        return simulate_and_check(lambda ranks: nullcontext(model), feeds, how, watch)
    return simulate_and_check(partial(Runtime(models[0].device, len(models)).load_on, model=models), feeds, how, watch)


def _one_for_each_rank(given: Sequence[Arrays], ranks: int) -> Sequence[Arrays]:
    """One set of inputs serves every rank."""
    if len(given) <= 1:
        return [given[0] if given else {}] * ranks
    if len(given) != ranks:
        raise InputError(f"there are {ranks} ranks, but inputs for {len(given)}")
    return given


def _compile_each(
    sources: Sequence[Source | Model], given: Sequence[Arrays], options: CompileOptions, watch: Stopwatch
) -> list[Model]:
    """Each rank's model, with the open dimensions that its inputs fix. Ranks that share a source share a model."""
    shapes = respelt(shapes_of(options), sources)
    names = {source: input_names(source) for source in dict.fromkeys(sources)}
    known = dict.fromkeys(name for own in names.values() for name in own)
    require_known_names(dict.fromkeys(chain(shapes, *given)), known)
    stay_open = any(kind in options for kind in GearKind) or None in map(fixed, shapes.values())
    compiled: dict[Source | Model, Model] = {}
    for source, arrays in zip(sources, given, strict=True):
        if source not in compiled:
            numeric = () if stay_open else [each.name for each in inputs_of(source) if each.dtype is not None]
            passed = {name: array.shape for name, array in only(numeric, arrays).items()}
            compiled[source] = compile_source(source, only(names[source], passed | shapes), options, watch)
    return [compiled[source] for source in sources]


def simulate_and_check(
    load: Callable[[Sequence[int]], AbstractContextManager[LoadedModel]],
    feeds: Sequence[Feed],
    how: RunOptions,
    watch: Stopwatch,
    on_outputs: Callable[[int, Arrays], None] | None = None,
) -> Run:
    """`load` gets the ranks that will be simulated."""
    models, conditions = [feed.model for feed in feeds], how.conditions
    if how.faults:
        conditions = with_faults(conditions, how.faults, list(map(cache(_notifies), models)))
    standing = list(range(len(models)))
    if how.timing_only and not any(model.host for model in models):
        standing = stand_ins([model.program for model in models], models[0].device, conditions)
    if len(set(models)) > 1:  # only the checker can say why ranks would wait for each other
        with watch.phase("check", "checking the ranks against each other"):
            require_pass(check_models(models))

    def on_step(rank: int, step: int, outputs: Arrays) -> None:
        if on_outputs:
            on_outputs(step, outputs)
        if rank == 0 and step + 1 < how.steps:
            progress.info("simulating step %d of %d", step + 2, how.steps)

    with load(sorted(set(standing))) as loaded, watch.phase("simulate", f"simulating step 1 of {how.steps}"):
        result = execute(
            loaded,
            feeds,
            timing_only=how.timing_only,
            steps=how.steps,
            seed=how.seed,
            conditions=conditions,
            on_step=on_step,
            stand_ins=standing,
        )
    with watch.phase("check", "checking the trace"):
        verdict = check_trace(result.trace, declared_by(result.models))
    summary = summarize(result, verdict, watch.seconds, timing_only=how.timing_only)
    if (whole := loaded.models[0]).gears or whole.host:
        summary["shapes"] = shapes_run(whole, feeds[0], result)
    summary["timing"] = trust_in(result.trace.tasks, models[0].device)
    if result.outputs and (spoilt := not_finite(result.outputs[0])):
        summary["not_finite"] = spoilt
    return Run(summary, result.trace, result.outputs)


def _notifies(model: Model) -> list[str]:
    return [
        task.name
        for task in model.tasks()
        if isinstance(task, Collective) or (isinstance(task, Record) and task.signal is Signal.NOTIFY)
    ]


def arrays_of(inputs: Inputs, untouched: Collection[str] = ()) -> dict[str, Array]:
    return read_inputs(inputs) if isinstance(inputs, str | PathLike) else as_arrays(inputs, untouched)


def only(names: Iterable[str], entries: Mapping[str, T]) -> dict[str, T]:
    return {name: entries[name] for name in names if name in entries}
