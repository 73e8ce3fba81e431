"""`npulab.run`."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Unpack

from npulab.api.calls import simulating
from npulab.api.compiling import compile_source, require_same_options
from npulab.api.options import Options, Request, read_options
from npulab.api.runs import Run
from npulab.api.simulating import Arrays, Inputs, RunOptions, arrays_of, simulate_and_check
from npulab.api.sources import (
    ModelLike,
    Source,
    as_list,
    inputs_of,
    open_each,
    require_inputs,
    respelt,
    shaped_by,
    traced_with,
)
from npulab.api.stopwatch import Stopwatch
from npulab.compiler.frontend.pytorch import is_module
from npulab.compiler.model import Model
from npulab.runtime.feeds import Feed, feed_for
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import LoadedModel, Runtime
from npulab.simulator.engine.conditions import MAX_TRIPS, Conditions, read_assumptions
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Shape


@simulating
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
    **options: Unpack[Options],
) -> Run:
    """Compile `model` if need be, simulate it and check the trace. What the check finds is in `summary["violations"]`.

    `inputs` maps names to arrays, or is an `.npz` file; without it, valid ones are made up from `seed`. For several
    ranks, `model` and `inputs` may each be a list with an entry for each rank.

    A loop stops the run after `max_trips` trips. `assume` gives a timing-only run, by name, the values of tensors that
    steer a branch, a loop or a shape.
    """
    conditions = Conditions(jitter, max_trips=max_trips, assumed=read_assumptions(assume))
    how = RunOptions(steps, timing_only, seed, conditions, as_list(faults))
    request, watch = read_options(options), Stopwatch()
    if isinstance(model, LoadedModel):
        return _run_loaded(model, inputs, request, how, watch)
    with watch.phase("load", "reading the model"):
        sources = open_each(as_list(model), _traced(as_list(model), inputs, request), verify_weights=not timing_only)
        given = _read_inputs(inputs, sources, request)
    if len(sources) == 1:
        sources *= max(1, len(given))
    models = _compile_each(sources, given, request, watch)
    if len(models) == 1:
        models *= models[0].ranks
    feeds = _feeds(models, given, respelt(request.fixed_shapes, sources), how)
    return simulate_and_check(partial(Runtime(models[0].device, len(models)).load_on, model=models), feeds, how, watch)


def _run_loaded(
    loaded: LoadedModel, inputs: Inputs | Sequence[Inputs] | None, request: Request, how: RunOptions, watch: Stopwatch
) -> Run:
    with watch.phase("load", "reading the inputs"):
        given = _read_inputs(inputs, loaded.models, request)
    for model in dict.fromkeys(loaded.models):
        require_same_options(model, shaped_by({}, model, request))
    shapes = respelt(request.fixed_shapes, loaded.models)
    shapes |= {name: lent.type.shape for name, lent in loaded.buffers.items()}
    return simulate_and_check(lambda _: nullcontext(loaded), _feeds(loaded.models, given, shapes, how), how, watch)


def _traced(models: Sequence[ModelLike], inputs: Inputs | Sequence[Inputs] | None, request: Request) -> Request:
    first = next(iter(as_list(inputs)), None)
    if first is None or not any(map(is_module, models)):
        return request
    return traced_with(arrays_of(first), models, request)


def _read_inputs(
    inputs: Inputs | Sequence[Inputs] | None, sources: Sequence[Source | Model], request: Request
) -> list[Arrays]:
    others = [each.name for source in dict.fromkeys(sources) for each in inputs_of(source) if each.dtype is None]
    given = [] if inputs is None else [respelt(arrays_of(each, others), sources) for each in as_list(inputs)]
    require_inputs(sources, respelt(request.shapes, sources), *given)
    return list(given)


def _for_each_rank(given: Sequence[Arrays], ranks: int) -> Sequence[Arrays]:
    """One set of inputs serves every rank."""
    if len(given) <= 1:
        return [given[0] if given else {}] * ranks
    if len(given) != ranks:
        raise InputError(f"there are {ranks} ranks, but inputs for {len(given)}")
    return given


def _compile_each(
    sources: Sequence[Source | Model], given: Sequence[Arrays], request: Request, watch: Stopwatch
) -> list[Model]:
    """Each rank's model, with the open dimensions that its inputs fix. Ranks that share a source share a model."""
    stay_open = "gearing" in request.choices or len(request.fixed_shapes) < len(request.shapes)
    compiled: dict[Source | Model, Model] = {}
    for source, arrays in zip(sources, _for_each_rank(given, len(sources)), strict=True):
        if source not in compiled:
            fixing = {} if stay_open or isinstance(source, Model) else arrays
            compiled[source] = compile_source(source, shaped_by(fixing, source, request), watch)
    return [compiled[source] for source in sources]


def _feeds(
    models: Sequence[Model], given: Sequence[Arrays], shapes: Mapping[str, Shape], how: RunOptions
) -> list[Feed]:
    if not (given or how.timing_only):
        require_host_memory(models)  # the inputs alone may be too much
    return [
        feed_for(model, own if given else None, shapes, None if how.timing_only else how.seed + rank)
        for rank, (model, own) in enumerate(zip(models, _for_each_rank(given, len(models)), strict=True))
    ]
