"""Runs a loaded model for some steps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from npulab.compiler.model import DynamicModel, Model
from npulab.runtime.dynamic import DynamicRun
from npulab.runtime.feeds import Feed
from npulab.runtime.gears import in_gear
from npulab.runtime.kernels import Kernels
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import LoadedModel
from npulab.simulator.engine.chip import LoadedProgram
from npulab.simulator.engine.conditions import Conditions
from npulab.simulator.engine.overflow import Overflow
from npulab.simulator.engine.replay import Launch, replay_in_turn
from npulab.simulator.engine.skipping import replay_skipping
from npulab.simulator.engine.small_values import SmallValues
from npulab.simulator.errors import InputError
from npulab.simulator.program.tasks import CollectiveTask, Group, Jump, Kernel, Role, Task
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass
from npulab.simulator.trace import Trace

MAX_STEPS = 100_000


@dataclass(frozen=True)
class Execution:
    """What running a model gave."""

    trace: Trace
    outputs: tuple[dict[str, Any], ...]
    """Each rank's outputs in the last step. A timing-only run has none."""
    models: Sequence[Model]
    """What each rank ran, with the memory that it had."""
    output_types: Mapping[str, str]
    overflows: Sequence[Overflow]
    """The overflows on all ranks: first of constants, and then of kernels in the order in which they came about."""
    fallback: Mapping[str, int] | None = None
    """A dynamic model's fallback kernels, which only a run can count."""
    earlier_gears: Sequence[Model] = ()
    """The other gears that ran, where the steps did not keep to one."""


def execute(
    loaded: LoadedModel,
    feeds: Sequence[Feed],
    conditions: Conditions,
    *,
    seed: int,
    timing_only: bool = False,
    steps: int = 1,
    on_step: Callable[[int, int, Mapping[str, Any]], None] = lambda *_: None,
    stand_ins: Sequence[int] = (),
) -> Execution:
    """Run each rank's feed, or only those of `stand_ins`. `on_step` gets each rank, step and its outputs."""
    if not loaded.programs:
        raise InputError(f"{loaded.models[0].name!r} has been unloaded; load it again")
    models = [feed.model for feed in feeds]
    if len(models) > 1 and any(isinstance(model, DynamicModel) for model in models):
        raise InputError("a dynamic model runs on one rank; give it fixed shapes, or gears")
    simulated = set(stand_ins or range(len(feeds)))
    programs = {program.chip.rank: program for program in loaded.programs if program.chip.rank in simulated}
    _require_same_layouts({rank: models[rank] for rank in programs})
    for rank in programs:
        loaded.runtime.variables(rank).arrange_for(models[rank])
    if not timing_only:
        require_host_memory(loaded.models)
        _copy_weights(loaded)
    outputs: tuple[dict[str, Any], ...] = tuple({} for _ in feeds)

    def after_step(rank: int, step: int, results: Mapping[str, Any]) -> None:
        outputs[rank].update(results)
        on_step(rank, step, results)

    of_kernels: dict[str, Overflow] = {}
    launches = {}
    for rank, program in programs.items():
        kernels = Kernels(seed, rank, None, of_kernels, loaded.runtime.steps_trained)
        launches[rank] = _launch(feeds[rank], program, kernels, partial(after_step, rank), timing_only=timing_only)
    of_constants = [] if timing_only else [found for model in dict.fromkeys(loaded.models) for found in model.overflows]
    if isinstance(models[0], DynamicModel):
        run = DynamicRun(models[0], launches[0], conditions)
        for step in range(steps):
            after_step(0, step, run.step(step, feeds[0].at(step)))
        ran, trace = _as_loaded(models[0], launches[0].loaded, run.activations_bound), run.trace()
        of_constants += [] if timing_only else run.overflows
        return Execution(trace, outputs, [ran], run.output_types, [*of_constants, *of_kernels.values()], run.fallback)
    for rank, launch in launches.items():
        if (whole := loaded.models[rank]) is not models[rank]:  # one of its gears runs
            models[rank] = _as_loaded(models[rank], launch.loaded, whole.activations_bound)
    types = {port.name: str(port.operand.type) for port in models[0].outputs}
    trace, replayed = replay_skipping(list(launches.values()), steps, conditions, stand_ins)
    for rank, own in zip(launches, replayed, strict=True) if trace.skips else ():
        models[rank] = replace(models[rank], program=own)
    ran_as = [models[rank] for rank in stand_ins] or models
    return Execution(trace, outputs, ran_as, types, [*of_constants, *of_kernels.values()])


def execute_in_turn(
    loaded: LoadedModel,
    steps: Iterable[tuple[int, Mapping[str, Array]]],
    on_outputs: Callable[[Mapping[str, Array]], None],
    conditions: Conditions,
    *,
    timing_only: bool,
    stand_ins: Sequence[int] = (),
) -> Execution:
    """Run the gear of that number in each step, on all ranks that are loaded. Each takes the inputs that it has.

    A step is asked for once `on_outputs` has had the last's, from the last rank. That is on a pipeline's last stage.
    """
    if not timing_only:
        require_host_memory(loaded.models)
        _copy_weights(loaded)
    of_kernels, inputs = dict[str, Overflow](), dict[str, Array]()
    launches: dict[int, list[Launch]] = {}

    def launch(gear: int, shared: LoadedProgram) -> Launch:
        def after_step(_: int, outputs: Mapping[str, Array]) -> None:
            if shared is loaded.programs[-1]:
                on_outputs(outputs)

        rank = shared.chip.rank
        feed, kernels = Feed(loaded.models[rank].gears[gear], inputs), Kernels(0, rank, overflows=of_kernels)
        return _launch(feed, shared, kernels, after_step, timing_only=timing_only)

    def in_turn() -> Iterator[Sequence[Launch]]:
        for gear, values in steps:
            inputs.update(values)
            if gear not in launches:
                launches[gear] = [launch(gear, shared) for shared in loaded.programs]
            yield launches[gear]

    trace = replay_in_turn(in_turn(), loaded.programs, conditions, stand_ins)
    ran: dict[Model, list[Model]] = {}
    for at, shared in enumerate(loaded.programs):
        if (whole := loaded.models[shared.chip.rank]) not in ran:
            gears = ((whole.gears[gear], own[at].loaded) for gear, own in launches.items())
            ran[whole] = [_as_loaded(gear, program, whole.activations_bound) for gear, program in gears]
    overflows = [] if timing_only else [*(found for whole in ran for found in whole.overflows), *of_kernels.values()]
    earlier = [gear for gears in ran.values() for gear in gears[:-1]]
    return Execution(trace, ({},), [ran[whole][-1] for whole in loaded.models], {}, overflows, earlier_gears=earlier)


def _launch(
    feed: Feed,
    shared: LoadedProgram,
    kernels: Kernels,
    after_step: Callable[[int, Mapping[str, Array]], None],
    *,
    timing_only: bool,
) -> Launch:
    model = feed.model
    program = shared if model.program is shared.program else in_gear(shared, model)
    if timing_only:
        small = _small_values(feed, kernels)

        def put_small_inputs(step: int) -> None:
            if small:
                for port in model.inputs:
                    small.put(port.operand, feed.values.get(port.name))

        return Launch(program, None, put_small_inputs, lambda step: after_step(step, {}), small)

    def put_inputs(step: int) -> None:
        values = feed.at(step).values
        for port in model.inputs:
            np.copyto(program.view(port.operand), values[port.name])

    def take_outputs(step: int) -> None:
        after_step(step, {port.name: program.view(port.operand).copy() for port in model.outputs})

    return Launch(program, replace(kernels, overflow=program.chip.overflow), put_inputs, take_outputs)


def _small_values(feed: Feed, kernels: Kernels) -> SmallValues | None:
    """The values that a timing-only run works out all the same, if they may steer a task, a length or a shape."""
    small = SmallValues(kernels)
    is_steered = any(isinstance(task, Jump) or _reads_a_length(task) for task in feed.model.tasks())
    if not (is_steered or isinstance(feed.model, DynamicModel)):
        return None
    for _, operand, weight in feed.model.preloads():
        if weight.is_small:
            small.put(operand, weight.load())
    return small


def _reads_a_length(task: Task) -> bool:
    return isinstance(task, Kernel) and task.work.op_class is OpClass.ATTENTION and task.work.sized_by is not None


def _as_loaded(model: Model, loaded: LoadedProgram, activations_bound: int) -> Model:
    """The model with the memory that it really had, which gears share and a dynamic run grows."""
    pairs = zip(model.program.regions, loaded.allocations, strict=True)
    regions = tuple(replace(region, size=allocation.size) for region, allocation in pairs)
    return replace(model, program=replace(model.program, regions=regions), activations_bound=activations_bound)


def _require_same_layouts(models: Mapping[int, Model]) -> None:
    """Refuse ranks whose different graphs chose different layouts for a tensor that they add up."""
    distinct = dict.fromkeys(models.values())
    if len(distinct) == 1:
        return
    exchanges = {model: [task for task in model.tasks() if isinstance(task, CollectiveTask)] for model in distinct}
    seen: dict[tuple[Group, str], TensorType] = {}
    for rank, model in models.items():
        for task in exchanges[model]:
            group = next((group for group in task.groups if rank in group), ())
            for operand in task.writes:
                first = seen.setdefault((group, operand.tensor), operand.type)
                if first.layout != operand.type.layout and first.plain == operand.type.plain:
                    raise InputError(
                        f"ranks {list(group)} keep {operand.tensor!r} in different layouts, {first.layout} and "
                        f"{operand.type.layout}, so they cannot add it up; use --disable-pass layouts"
                    )


def _copy_weights(loaded: LoadedModel) -> None:
    if loaded.has_weights:
        return
    for rank, (model, program) in enumerate(zip(loaded.models, loaded.programs, strict=True)):
        for region, operand, weight in model.preloads():
            if operand.region in program.lent:
                continue
            if region.role is Role.BORROWED:
                raise InputError(
                    f"input {region.name!r} is the caller's to hold; give Runtime.load a buffer, or try --timing-only"
                )
            if not weight.has_values:
                raise InputError(f"weight {operand.tensor!r} has no values, so the model serves only for --timing-only")
            if region.role is Role.VARIABLE:
                loaded.runtime.variables(rank).view(region.name)
            else:
                np.copyto(program.view(operand), weight.load(rank))
    loaded.has_weights = True
