"""A compiled model, an estimate, and the stages of a build."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from npulab.compiler.model import MemoryUse, Model
from npulab.compiler.model.record import Converted, Port
from npulab.profiling.render.text.sections import COSTLIEST, fallback_lines, laid_out, memory_lines, schedule_lines
from npulab.profiling.render.text.variants import (
    describe_dynamic_nodes,
    describe_gears,
    describe_growth,
    describe_submodels,
    host_facts,
)
from npulab.profiling.run.summary import policies_of
from npulab.profiling.run.values import describe_overflows
from npulab.simulator.errors import some
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Jump
from npulab.simulator.units import format_bytes, format_time


def describe_model(model: Model, file: Path | None = None) -> str:
    sections = [
        ("inputs", [f"{each.name}: {each}" for each in model.parameters]),
        ("outputs", _outputs(model)),
        ("step time", _least_time(model)),
        ("gears", describe_gears(model)),
        ("submodels", describe_submodels(model)),
        ("dynamic", describe_dynamic_nodes(model)),
        ("memory", memory_lines(model.memory, model.device) + describe_growth(model)),
        ("schedule", schedule_lines(model.counts, policies_of(model))),
        ("passes", _passes(model)),
        ("conversions", _conversions(model.conversions)),
        ("values", describe_overflows(model.overflows)),
        ("fallback", fallback_lines(model.fallback)),
        ("file", [f"{file} ({format_bytes(file.stat().st_size)})"] if file else []),
    ]
    return laid_out(f"{model.name} for {model.device.name}", sections)


def describe_estimate(name: str, device: Device, memory: MemoryUse, problem: str | None) -> str:
    verdict = f"{name} {'does not fit' if problem else 'fits'} {device.name}"
    return laid_out(verdict, [("memory", memory_lines(memory, device)), ("why", (problem or "").splitlines())])


def describe_stages(seconds: Mapping[str, float]) -> str:
    width = max(map(len, seconds), default=0)
    stages = [f"{stage:<{width}} {spent:7.3f} s" for stage, spent in seconds.items()]
    return laid_out(f"built in {sum(seconds.values()):.3f} s", [("stages", stages)])


def model_facts(model: Model) -> dict[str, Any]:
    def ports(listed: Sequence[Port]) -> dict[str, Any]:
        return {port.name: {"dtype": port.operand.type.dtype.name, "shape": port.operand.type.shape} for port in listed}

    return {
        "model": model.name,
        "device": model.device.name,
        "policies": policies_of(model),
        "inputs": ports(model.inputs),
        "outputs": ports(model.outputs),
        "counts": model.counts,
        "step_bound_ns": model.step_bound_ns,
        "memory": model.memory,
        "regions": list(map(asdict, model.program.regions)),
        "logical_streams": model.program.logical_streams,
        "passes": model.rewrites,
        "conversions": list(map(asdict, model.conversions)),
        "fallback": model.fallback,
        **({"overflows": model.overflows} if model.overflows else {}),
        **{
            kind: list(map(model_facts, getattr(model, kind)))
            for kind in ("gears", "submodels")
            if getattr(model, kind)
        },
        **host_facts(model),
    }


def _least_time(model: Model) -> list[str]:
    caveat = ", for no trips and the quickest branches" if any(isinstance(task, Jump) for task in model.tasks()) else ""
    return [] if model.gears or model.host else [f"at least {format_time(model.step_bound_ns)}{caveat}"]


def _outputs(model: Model) -> list[str]:
    if model.host:
        return [some(model.host.body.outputs, limit=20)]
    return [f"{port.name}: {port.operand.type}" for port in model.outputs]


def _passes(model: Model) -> list[str]:
    """How many places each pass changed."""
    counts = ", ".join(f"{name}={count}" for name, count in model.rewrites.items())
    disabled = [f"disabled: {', '.join(model.options.disable_passes)}"] if model.options.disable_passes else []
    return [*textwrap.wrap(counts, 90, break_on_hyphens=False), *disabled]


def _conversions(conversions: Sequence[Converted]) -> list[str]:
    costliest = sorted(conversions, key=lambda each: -each.solo_ns)[:COSTLIEST]
    total = f"{len(conversions)} at run time, taking {format_time(sum(each.solo_ns for each in conversions))}"
    more = "; --json lists them all" if len(conversions) > len(costliest) else ""
    lines = (f"{format_time(each.solo_ns):>10} {each.op}: {each.why}" for each in costliest)
    return [total + more, *lines] if conversions else []
