"""A run's figures, as `summary.json` holds them."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, cast

import numpy as np
import pyarrow as pa
from typing_extensions import TypedDict

from npulab.compiler.model import Counts, MemoryUse, Model
from npulab.profiling.calibration.trust import Trust
from npulab.profiling.checker import Declared, Verdict
from npulab.profiling.steps import step_times
from npulab.simulator.tensors import Array, is_float

FORMAT = 1
PHASES = ("load", "compile", "simulate", "check", "write")


class Summary(TypedDict):
    format: int
    model: str
    device: str
    ranks: int
    policies: dict[str, str]
    timing_only: bool
    counts: Counts
    step_ns: list[int]
    step_bound_ns: int
    memory: MemoryUse
    fallback: dict[str, int]
    violations: list[dict[str, Any]]
    wall_s: dict[str, float]
    timing: NotRequired[Trust]
    not_finite: NotRequired[dict[str, list[int]]]
    loss: NotRequired[list[float | None]]
    trained: NotRequired[list[str]]


def device_memory(memory: MemoryUse) -> int:
    """All that a model takes of HBM, of which the P2P pool is a part."""
    return memory["activations"] + memory["weights"] + memory["variables"] + memory["io"] + memory["p2p"]


def policies_of(model: Model) -> dict[str, str]:
    return {name: str(getattr(model.options, name)) for name in ("streams", "memory", "precision")}


def declared_by(models: Sequence[Model]) -> Declared:
    distinct = list(dict.fromkeys(models))
    return Declared(_most([model.counts for model in distinct]), _most([model.memory for model in distinct]))


def summarize(
    models: Sequence[Model], steps: pa.Table, verdict: Verdict, wall_s: Mapping[str, float], *, timing_only: bool
) -> Summary:
    """Where ranks run different models, each figure is that of the rank with the most."""
    first, declared = models[0], declared_by(models)
    return {
        "format": FORMAT,
        "model": first.name,
        "device": first.device.name,
        "ranks": len(models),
        "policies": policies_of(first),
        "timing_only": timing_only,
        "counts": cast(Counts, declared.counts),
        "step_ns": step_times(steps),
        "step_bound_ns": max(model.step_bound_ns for model in models),
        "memory": cast(MemoryUse, declared.memory),
        "fallback": _most([model.fallback for model in dict.fromkeys(models)]),
        "violations": [finding.as_json() for finding in verdict.violations],
        "wall_s": {phase: round(wall_s.get(phase, 0.0), 4) for phase in PHASES},
    }


def not_finite(outputs: Mapping[str, Array]) -> dict[str, list[int]]:
    """For each output with NaN or infinite values: how many, and of how many."""
    counts = {name: int(np.sum(~np.isfinite(array))) for name, array in outputs.items() if is_float(array.dtype)}
    return {name: [count, outputs[name].size] for name, count in counts.items() if count}


def _most(figures: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    return {key: max(other.get(key, 0) for other in figures) for each in figures for key in each}
