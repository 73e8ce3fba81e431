"""Runs, models and verdicts as the text that the command line prints."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow.compute as pc

from npulab.compiler.model import Converted, Counts, MemoryUse, Model, Port
from npulab.profiling.calibration.trust import describe_trust
from npulab.profiling.checker import Verdict
from npulab.profiling.checker.rows import records
from npulab.profiling.run import Run
from npulab.profiling.summary import ShapesRun, Summary, describe_shapes, device_memory, policies_of
from npulab.profiling.variants import (
    describe_dynamic_nodes,
    describe_gears,
    describe_growth,
    describe_submodels,
    host_facts,
)
from npulab.simulator.device import Device
from npulab.simulator.errors import some
from npulab.simulator.host import HOST_ENGINE
from npulab.simulator.tasks import Jump
from npulab.simulator.units import counted, format_bytes, format_time

Section: TypeAlias = tuple[str, Sequence[str]]
Step: TypeAlias = Mapping[str, Any]
"""A row of the step trace."""
INPUT_BOUND_SHARE = 0.1
COSTLIEST = 5
MAX_FINDINGS = 10


def describe_run(run: Run, folder: Path | None = None) -> str:
    summary = run.summary
    device = f"{summary['ranks']} × {summary['device']}" if summary["ranks"] > 1 else summary["device"]
    title = f"{summary['model']} on {device}, {counted(len(summary['step_ns']), 'step')}"
    sections = [
        ("shapes", _shapes(summary["shapes"]) if "shapes" in summary else []),
        ("step time", [_step_time(summary["step_ns"], summary["step_bound_ns"])]),
        ("host", _host(run)),
        ("timing", [describe_trust(summary["timing"])] if "timing" in summary else []),
        *(_training(run) if "loss" in summary else ()),
        ("memory", _memory(summary["memory"], run.trace.device)),
        ("schedule", _schedule(summary["counts"], summary["policies"])),
        ("costliest", list(_costliest(run))),
        ("fallback", _fallback(summary["fallback"])),
        ("outputs", _not_finite(summary)),
        ("check", _violations(summary["violations"], folder)),
        ("files", _files(folder) if folder else []),
    ]
    return _layout(title + ", timing only" * summary["timing_only"], sections)


def describe_model(model: Model, file: Path | None = None) -> str:
    sections = [
        ("inputs", [f"{each.name}: {each}" for each in model.parameters]),
        ("outputs", _outputs(model)),
        ("step time", _least_time(model)),
        ("gears", describe_gears(model)),
        ("submodels", describe_submodels(model)),
        ("dynamic", describe_dynamic_nodes(model)),
        ("memory", _memory(model.memory, model.device) + describe_growth(model)),
        ("schedule", _schedule(model.counts, policies_of(model))),
        ("passes", _passes(model)),
        ("conversions", _conversions(model.conversions)),
        ("fallback", _fallback(model.fallback)),
        ("file", [f"{file} ({format_bytes(file.stat().st_size)})"] if file else []),
    ]
    return _layout(f"{model.name} for {model.device.name}", sections)


def describe_estimate(name: str, device: Device, memory: MemoryUse, problem: str | None) -> str:
    verdict = f"{name} {'does not fit' if problem else 'fits'} {device.name}"
    return _layout(verdict, [("memory", _memory(memory, device)), ("why", (problem or "").splitlines())])


def describe_stages(seconds: Mapping[str, float]) -> str:
    width = max(map(len, seconds), default=0)
    stages = [f"{stage:<{width}} {spent:7.3f} s" for stage, spent in seconds.items()]
    return _layout(f"built in {sum(seconds.values()):.3f} s", [("stages", stages)])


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
        **{
            kind: list(map(model_facts, getattr(model, kind)))
            for kind in ("gears", "submodels")
            if getattr(model, kind)
        },
        **host_facts(model),
    }


def describe_verdict(verdict: Verdict) -> str:
    size = f"{counted(verdict.tasks, 'task')} and {counted(verdict.accesses, 'access', 'accesses')}"
    lines = [
        f"passed: {size} are right under every timing"
        if verdict.passed
        else f"FAILED: {counted(len(verdict.violations), 'violation')} in {size}"
    ]
    for heading, findings in (("", verdict.violations), ("advice: ", verdict.advice)):
        if findings:
            lines.append(some((f"{heading}{finding}" for finding in findings), "\n", MAX_FINDINGS))
    if verdict.left_to_runs:
        lines.append(
            f"left to each run, which makes and checks their tasks: {counted(verdict.left_to_runs, 'dynamic node')}"
        )
    if verdict.unchecked:
        lines.append(f"not checked, for want of its table: {'; '.join(verdict.unchecked)}")
    return "\n".join(lines)


def _layout(title: str, sections: Sequence[Section]) -> str:
    lines = [
        f"  {'' if index else heading:<11} {line}" for heading, body in sections for index, line in enumerate(body)
    ]
    return "\n".join([title, *lines])


def _against(figure: float, bound: float, text: str) -> str:
    return f"{figure / bound:.2f}× the bound of {text}" if bound else "the bound is 0"


def _step_time(steps: Sequence[int], bound: int) -> str:
    spread = (
        f" in the last step ({format_time(min(steps))} to {format_time(max(steps))})" if len(set(steps)) > 1 else ""
    )
    return f"{format_time(steps[-1])}{spread}, {_against(steps[-1], bound, format_time(bound))}"


def _least_time(model: Model) -> list[str]:
    caveat = ", for no trips and the quickest branches" * any(isinstance(task, Jump) for task in model.tasks())
    return [] if model.gears or model.host else [f"at least {format_time(model.step_bound_ns)}{caveat}"]


def _outputs(model: Model) -> list[str]:
    if model.host:
        return [some(model.host.body.outputs, limit=20)]
    return [f"{port.name}: {port.operand.type}" for port in model.outputs]


def _shapes(shapes: ShapesRun) -> list[str]:
    return [describe_shapes(shapes), "gives " + some(f"{name} {type}" for name, type in shapes["outputs"].items())]


def _host(run: Run) -> list[str]:
    """What the host of a dynamic model did in the last step."""
    step = run.steps.to_pylist()[-1]
    within = (pc.field("end_ns") > step["start_ns"]) & (pc.field("start_ns") < step["end_ns"])
    own = run.tasks.filter(within & (pc.field("stream") < 0) & (pc.field("engine") == HOST_ENGINE))
    spans = records(own, "kind", "name", "start_ns", "end_ns")
    if not spans:
        return []
    waits = [(name, end - start) for kind, name, start, end in spans if kind == "event_wait" and name != "done"]
    busy = sum(end - start for kind, _, start, end in spans if kind != "event_wait")
    launches = counted(sum(kind == "notify_record" for kind, *_ in spans), "launch", "launches")
    lines = [f"busy for {format_time(busy)} ({busy / step['iteration_ns']:.0%} of the step), with {launches}"]
    if waits:
        name, longest = max(waits, key=lambda wait: wait[1])
        total = f"{counted(len(waits), 'wait')} for the device, {format_time(sum(ns for _, ns in waits))} in all"
        lines.append(f"{total}; the longest is for the {name} ({format_time(longest)})")
    return lines


def _training(run: Run) -> list[Section]:
    """The last step, on the rank that the picture shows."""
    steps = run.steps.to_pylist()
    own = [step for step in steps if step["rank"] == run.busiest_rank]
    first, last, trained = own[0], own[-1], run.summary.get("trained", [])
    phases = _phases(last)
    if any(_phases(step) != phases for step in steps if step["step"] == last["step"]):
        phases += f" (rank {last['rank']}, the busiest)"
    return [
        ("phases", [phases, *_starvation(last, first)]),
        ("all-reduce", _reduces(last, run)),
        ("loss", _losses(run.summary["loss"])),
        ("trained", [f"{counted(len(trained), 'parameter')}: {some(trained, limit=3)}"] if trained else []),
    ]


def _phases(step: Step) -> str:
    times = {"data wait": step["data_wait_ns"], "fp to bp": step["fp_to_bp_ns"], "refresh": step["refresh_ns"]}
    return ", ".join(f"{phase} {'N/A' if ns is None else format_time(ns)}" for phase, ns in times.items())


def _starvation(step: Step, first: Step) -> list[str]:
    """The queue is full when the first step starts, so that step shows what taking a batch costs with no wait."""
    waited = sum(step["get_next_ns"]) - sum(first["get_next_ns"])
    if waited < INPUT_BOUND_SHARE * step["iteration_ns"]:
        return []
    return [f"input-bound: the device waits {format_time(waited)} for the host's next batch"]


def _reduces(step: Step, run: Run) -> list[str]:
    if not (times := step["reduce_ns"]):
        return []
    own = (pc.field("rank") == step["rank"]) & (pc.field("step") == step["step"])
    reduces = run.tasks.filter(own & (pc.field("op") == "AllReduce"))["task"]
    written = run.accesses.filter(pc.field("task").isin(reduces) & pc.field("write"))
    size, total, hidden = sum(written["size"].to_pylist()), sum(times), step["hidden_ns"]
    split = f"{format_time(hidden)} hidden ({hidden / total:.0%}), {format_time(step['exposed_ns'])} exposed"
    return [
        f"{format_bytes(size)} in {counted(len(times), 'reduce')} taking {format_time(total)}: {split}",
        f"each: {some(map(format_time, times))}",
    ]


def _losses(losses: Sequence[float | None]) -> list[str]:
    texts = ["not finite" if loss is None else f"{loss:.6g}" for loss in losses]
    shown = texts if len(texts) <= 6 else [*texts[:3], "…", *texts[-2:]]
    return [" → ".join(shown)] if shown else []


def _memory(memory: MemoryUse, device: Device | None) -> list[str]:
    activations, bound = memory["activations"], memory["activations_bound"]
    others = {
        "weights": memory["weights"],
        "variables": memory["variables"],
        "inputs and outputs": memory["io"],
        "P2P": memory["p2p"],
    }
    total = device_memory(memory)
    svm = f", SVM {format_bytes(memory['svm'])}" if memory["svm"] else ""
    capacity = f" of {format_bytes(device.memory.hbm_bytes)} ({total / device.memory.hbm_bytes:.1%})" if device else ""
    return [
        f"activations {format_bytes(activations)}, {_against(activations, bound, format_bytes(bound))}",
        *filter(None, [", ".join(f"{name} {format_bytes(size)}" for name, size in others.items() if size)]),
        f"HBM in all {format_bytes(total)}{capacity}; host {format_bytes(memory['host'])}{svm}",
    ]


def _schedule(counts: Counts, policies: Mapping[str, str]) -> list[str]:
    resources = [
        counted(counts["streams"], "stream"),
        counted(counts["events"], "event"),
        counted(counts["notifies"], "notify", "notifies"),
    ]
    sizes = f"{counted(counts['nodes'], 'node')} as {counted(counts['tasks'], 'task')}"
    flags = " ".join(f"--{option} {choice}" for option, choice in policies.items() if choice != "keep")
    return [f"{', '.join(resources)}; {sizes} ({flags})"]


def _passes(model: Model) -> list[str]:
    """How many places each pass changed."""
    counts = ", ".join(f"{name}={count}" for name, count in model.rewrites.items())
    disabled = [f"disabled: {', '.join(model.options.disabled_passes)}"] if model.options.disabled_passes else []
    return [*textwrap.wrap(counts, 90, break_on_hyphens=False), *disabled]


def _conversions(conversions: Sequence[Converted]) -> list[str]:
    costliest = sorted(conversions, key=lambda each: -each.solo_ns)[:COSTLIEST]
    total = f"{len(conversions)} at run time, taking {format_time(sum(each.solo_ns for each in conversions))}"
    more = "; --json lists them all" * (len(conversions) > len(costliest))
    lines = (f"{format_time(each.solo_ns):>10} {each.op}: {each.why}" for each in costliest)
    return [total + more, *lines] if conversions else []


def _costliest(run: Run) -> Iterator[str]:
    """By op type, on the busiest rank in the last step."""
    last = (pc.field("step") == pc.max(run.tasks["step"])) & (pc.field("rank") == run.busiest_rank)
    tasks = run.tasks.filter(last & (pc.field("stream") >= 0) & pc.field("op").is_valid())
    tasks = tasks.append_column("ns", pc.subtract(tasks["end_ns"], tasks["start_ns"])).sort_by([("ns", "descending")])
    by_op = tasks.group_by("op", use_threads=False).aggregate(
        [("ns", "sum"), ("ns", "count"), ("ns", "max"), ("name", "first")]
    )
    ops, total = by_op.sort_by([("ns_sum", "descending")]).to_pylist()[:COSTLIEST], pc.sum(tasks["ns"]).as_py()
    width = max((len(op["op"]) for op in ops), default=0)
    for op in ops:
        longest = f"longest {op['name_first']} ({format_time(op['ns_max'])})"
        share = f"{format_time(op['ns_sum']):>10} {op['ns_sum'] / total:>4.0%}"
        yield f"{op['op']:<{width}} {share} {op['ns_count']:>4} ×  {longest}"


def _fallback(counts: Mapping[str, int]) -> list[str]:
    listed = ", ".join(f"{op} × {count}" for op, count in counts.items())
    return [f"{listed}, run on the CPU engine by onnx.reference or TensorFlow"] if counts else []


def _not_finite(summary: Summary) -> list[str]:
    spoilt = [f"{name!r} ({count:,} of {size:,})" for name, (count, size) in summary.get("not_finite", {}).items()]
    is_narrowed = summary["policies"].get("precision", "keep") != "keep"
    advice = "; `npulab accuracy` finds the node that overflows" * is_narrowed
    return [f"NaN or infinite values in {some(spoilt)}{advice}"] if spoilt else []


def _violations(violations: Sequence[Mapping[str, Any]], folder: Path | None) -> list[str]:
    if not violations:
        return ["passed: no race, deadlock or stray access under any timing"]
    command = f"npulab check {folder}" if folder else "npulab.check(run)"
    first = [f"{finding['rule']}: {finding['message']}" for finding in violations[:3]]
    return [
        f"FAILED with {counted(len(violations), 'violation')}; `{command}` gives each with its mend",
        *first,
    ]


def _files(folder: Path) -> list[str]:
    names = ("summary.json", "outputs.npz", "weights.npz", "tasks.parquet", "accesses.parquet", "steps.parquet")
    return [
        f"{folder / 'timeline.png'}, {folder / 'timeline.json'} (for ui.perfetto.dev)",
        "also " + ", ".join(name for name in names if (folder / name).exists()),
        f"`npulab report {folder}` shows the critical path, idle time and memory map",
    ]
