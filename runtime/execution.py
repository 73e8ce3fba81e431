"""Runs a loaded model for some steps."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npulab.compiler.model import Model
from npulab.runtime.kernels import Kernels
from npulab.runtime.runtime import LoadedModel
from npulab.simulator.chip import LoadedProgram
from npulab.simulator.conditions import Conditions
from npulab.simulator.errors import InputError
from npulab.simulator.replay import Launch, replay
from npulab.simulator.sites import Compute
from npulab.simulator.small_values import SmallValues
from npulab.simulator.tasks import Activate, Collective, Group, Jump, Kernel, Role
from npulab.simulator.tensors import Array, TensorType
from npulab.simulator.trace import Trace
from npulab.simulator.units import format_bytes

MAX_STEPS = 100_000


@dataclass(frozen=True)
class Execution:
    trace: Trace
    outputs: tuple[dict[str, Array], ...]
    """Each rank's outputs in the last step. A timing-only run has none."""


def execute(
    loaded: LoadedModel,
    inputs: Sequence[Mapping[str, Array]],
    *,
    timing_only: bool,
    steps: int,
    seed: int,
    conditions: Conditions,
    on_step: Callable[[int, int, Mapping[str, Array]], None],
) -> Execution:
    """`inputs` holds each rank's, or may be empty in a timing-only run. `on_step` gets the rank, step and outputs."""
    if not loaded.programs:
        raise InputError(f"{loaded.models[0].name!r} has been unloaded; load it again")
    outputs: tuple[dict[str, Array], ...] = tuple({} for _ in loaded.programs)

    def launch(rank: int, model: Model, program: LoadedProgram) -> Launch:
        kernels = Kernels(seed, rank, None if timing_only else program.chip.overflow)
        if timing_only:
            is_steered = any(isinstance(task, Jump | Activate) for task in model.tasks())
            small = _small_values(model, inputs[rank] if inputs else {}, kernels) if is_steered else None
            return Launch(program, after_step=lambda step: on_step(rank, step, {}), small=small)

        def put_inputs(step: int) -> None:
            for port in model.inputs:
                np.copyto(program.view(port.operand), inputs[rank][port.name])

        def take_outputs(step: int) -> None:
            outputs[rank].update({port.name: program.view(port.operand).copy() for port in model.outputs})
            on_step(rank, step, outputs[rank])

        return Launch(program, kernels, put_inputs, take_outputs)

    _require_same_layouts(loaded.models)
    for rank, model in enumerate(loaded.models):
        loaded.runtime.variables(rank).arrange_for(model)
    if not timing_only:
        require_host_memory(loaded.models)
        _copy_weights(loaded)
    launches = [launch(rank, *pair) for rank, pair in enumerate(zip(loaded.models, loaded.programs, strict=True))]
    return Execution(replay(launches, steps, conditions), outputs)


def _small_values(model: Model, inputs: Mapping[str, Array], kernels: Callable[[Kernel], Compute]) -> SmallValues:
    small = SmallValues(kernels)
    for port in model.inputs:
        small.put(port.operand, inputs.get(port.name))
    for operand, weight in zip(model.program.preloaded, model.weights, strict=True):
        if weight.is_small:
            small.put(operand, weight.load())
    return small


def require_host_memory(models: Sequence[Model]) -> None:
    """Refuse a full run of `models`, one on each rank, that could only end with the process killed."""
    need = sum(region.size for model in models for region in model.program.regions)
    if hasattr(os, "sysconf") and need > (have := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise InputError(
            f"a full run keeps {format_bytes(need)} of device memory in this computer's {format_bytes(have)}; "
            "try --timing-only, which keeps none"
        )


def _require_same_layouts(models: Sequence[Model]) -> None:
    """Ranks with different graphs choose a shared parameter's layout apart, and its gradients must add up."""
    distinct = dict.fromkeys(models)
    if len(distinct) == 1:
        return
    exchanges = {model: [task for task in model.tasks() if isinstance(task, Collective)] for model in distinct}
    seen: dict[tuple[Group, str], TensorType] = {}
    for rank, model in enumerate(models):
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
        for operand, weight in zip(model.program.preloaded, model.weights, strict=True):
            region = model.program.regions[operand.region]
            if operand.region in program.lent:
                continue
            if region.role is Role.BORROWED:
                raise InputError(
                    f"input {region.name!r} is the caller's to hold; give Runtime.load a buffer, or try --timing-only"
                )
            if not weight.has_values():
                raise InputError(f"weight {operand.tensor!r} has no values, so the model serves only for --timing-only")
            if region.role is Role.VARIABLE:
                loaded.runtime.variables(rank).view(region.name)
            else:
                np.copyto(program.view(operand), weight.load())
    loaded.has_weights = True
