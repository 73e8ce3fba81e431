"""`npulab.run`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from typing import Any, TypeAlias, TypeVar, Unpack

from npulab.api.compiling import compile_source, require_pass
from npulab.api.options import CompileOptions, require_known, shapes_of
from npulab.api.sources import ModelLike, as_list, input_names, open_each
from npulab.api.stopwatch import Stopwatch, progress
from npulab.compiler.frontend.signature import require_known_names
from npulab.compiler.model import Model
from npulab.profiling.checker import check_trace
from npulab.profiling.models import check_models
from npulab.profiling.run import Run
from npulab.profiling.steps import step_trace
from npulab.profiling.summary import declared_by, summarize
from npulab.runtime.execution import MAX_STEPS, execute, require_host_memory
from npulab.runtime.inputs import as_arrays, bind, made_up, read_inputs
from npulab.runtime.runtime import LoadedModel, Runtime
from npulab.simulator.conditions import Conditions, with_faults
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import Collective, Record, Signal
from npulab.simulator.tensors import Array

T = TypeVar("T")
Inputs: TypeAlias = Mapping[str, Any] | str | PathLike[str]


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


def run(
    model: ModelLike | Sequence[ModelLike] | LoadedModel,
    inputs: Inputs | Sequence[Inputs] | None = None,
    *,
    steps: int = 1,
    timing_only: bool = False,
    seed: int = 0,
    jitter: int | None = None,
    faults: Sequence[str] = (),
    **options: Unpack[CompileOptions],
) -> Run:
    """Compile `model` if need be, simulate it and check the trace. What the check finds is in `summary["violations"]`.

    `inputs` maps names to arrays, or is an `.npz` file; without it, valid ones are made up from `seed`. For several
    ranks, `model` and `inputs` may each be a list with an entry for each rank.
    """
    require_known(options)
    how, watch = RunOptions(steps, timing_only, seed, Conditions(jitter), as_list(faults)), Stopwatch()
    with watch.phase("load", "reading the model"):
        listed = model.models if isinstance(model, LoadedModel) else as_list(model)
        sources = open_each(listed, verify_weights=not timing_only)
        given = [] if inputs is None else [arrays_of(each) for each in as_list(inputs)]
    shapes = shapes_of(options)
    require_known_names(
        {*shapes}.union(*given), dict.fromkeys(name for source in sources for name in input_names(source))
    )
    compiled: dict[object, Model] = {}
    for rank, source in enumerate(sources):
        if source not in compiled:
            fixed = {name: array.shape for name, array in given[rank % len(given)].items()} if given else {}
            compiled[source] = compile_source(source, only(input_names(source), fixed | shapes), options, watch)
    models = [compiled[source] for source in sources]
    if len(models) == 1 and not isinstance(model, LoadedModel):
        models *= max(models[0].ranks, len(given))
    if len(given) not in (0, 1, len(models)):
        raise InputError(f"there are {len(models)} ranks, but inputs for {len(given)}")

    def inputs_of(rank: int) -> Mapping[str, Array]:
        ports = models[rank].inputs
        return (
            bind(ports, only((port.name for port in ports), given[rank % len(given)]))
            if given
            else made_up(ports, seed + rank)
        )

    bound = [inputs_of(rank) for rank in range(len(models))] if given or not timing_only else []
    with (
        nullcontext(model)
        if isinstance(model, LoadedModel)
        else Runtime(models[0].device, len(models)).load(models) as loaded
    ):
        return simulate_and_check(loaded, bound, how, watch)


def simulate_and_check(
    loaded: LoadedModel,
    inputs: Sequence[Mapping[str, Array]],
    how: RunOptions,
    watch: Stopwatch,
    on_outputs: Callable[[int, Mapping[str, Array]], None] | None = None,
) -> Run:
    models = loaded.models
    conditions = (
        with_faults(how.conditions, how.faults, [_notifies(model) for model in models])
        if how.faults
        else how.conditions
    )
    if len(set(models)) > 1:  # only the checker can say why ranks would wait for each other
        with watch.phase("check", "checking the ranks against each other"):
            require_pass(check_models(models))

    def on_step(rank: int, step: int, outputs: Mapping[str, Array]) -> None:
        if on_outputs:
            on_outputs(step, outputs)
        if rank == 0 and step + 1 < how.steps:
            progress.info("simulating step %d of %d", step + 2, how.steps)

    if not how.timing_only:
        require_host_memory(loaded)
    with watch.phase("simulate", f"simulating step 1 of {how.steps}"):
        result = execute(
            loaded,
            None if how.timing_only else inputs,
            steps=how.steps,
            seed=how.seed,
            conditions=conditions,
            on_step=on_step,
        )
    with watch.phase("check", "checking the trace"):
        verdict = check_trace(result.trace, declared_by(models))
    summary = summarize(models, step_trace(result.trace.tasks), verdict, watch.seconds, timing_only=how.timing_only)
    return Run(summary, result.trace, result.outputs)


def _notifies(model: Model) -> list[str]:
    return [
        task.name
        for task in model.tasks()
        if isinstance(task, Collective) or (isinstance(task, Record) and task.signal is Signal.NOTIFY)
    ]


def arrays_of(inputs: Inputs) -> dict[str, Array]:
    return read_inputs(inputs) if isinstance(inputs, str | PathLike) else as_arrays(inputs)


def only(names: Iterable[str], entries: Mapping[str, T]) -> dict[str, T]:
    return {name: entries[name] for name in names if name in entries}
