"""The builder. Each stage takes what it needs and returns a frozen result."""

from collections.abc import Mapping
from dataclasses import dataclass

from npulab.compiler.build.bodies import BuiltBody
from npulab.compiler.build.bounds import step_bound
from npulab.compiler.build.budget import MemoryLimitError, plan_to_fit
from npulab.compiler.build.events import Schedule
from npulab.compiler.build.fit import require_fit, require_own_kernels, require_within_limits
from npulab.compiler.build.jobs import Jobs
from npulab.compiler.build.memory import MemoryPlan
from npulab.compiler.build.prepare import prepare_graph, prepare_jobs
from npulab.compiler.build.program import generate_body, generate_program
from npulab.compiler.graph import Graph
from npulab.compiler.model import Converted, Model
from npulab.compiler.ops.conversions import Conversion
from npulab.compiler.ops.steered import Steered
from npulab.compiler.options import BuildOptions, for_part
from npulab.compiler.passes.pipeline import Optimised, optimise
from npulab.compiler.stages import Observer, unobserved
from npulab.simulator.device import Device


@dataclass(frozen=True)
class Resources:
    """All that is decided before there are tasks."""

    rewrites: Mapping[str, int]
    jobs: Jobs
    schedule: Schedule
    memory: MemoryPlan
    shortfall: MemoryLimitError | None

    def require_fit(self, device: Device) -> None:
        if self.shortfall:
            raise self.shortfall
        require_fit(self.memory, device)


def assign_resources(
    graph: Graph, device: Device, options: BuildOptions, observe: Observer = unobserved, *, is_part: bool = False
) -> Resources:
    return _resources(optimise(graph, options, observe, is_part=is_part), device, options, observe)


def _resources(
    optimised: Optimised, device: Device, options: BuildOptions, observe: Observer = unobserved
) -> Resources:
    graph = prepare_graph(optimised.graph, options.directives.memory)
    observe("copies", graph)
    if not options.fallback:
        require_own_kernels(graph)
    bodies = {
        node: [_build_body(body, node.op.state, device, options) for body in node.op.bodies]
        for node in graph.nodes
        if isinstance(node.op, Steered)
    }
    jobs = prepare_jobs(graph, device, options.directives.memory, options.directives.kernels, bodies)
    observe("engines", jobs)
    plan, memory = plan_to_fit(jobs, device, options, observe)
    resources = Resources(optimised.rewrites, jobs, plan.schedule, memory, plan.shortfall)
    observe("memory", resources)
    return resources


def _build_body(graph: Graph, state: int, device: Device, options: BuildOptions) -> BuiltBody:
    options = for_part(options, (value.name for value in graph.inputs[:state]))
    resources = _resources(Optimised(graph, {}), device, options)
    jobs, operand = resources.jobs, resources.memory.operand
    return BuiltBody(
        generate_body(jobs, resources.schedule, resources.memory, device, options),
        inputs=tuple(map(operand, jobs.graph.inputs)),
        outputs=tuple(map(operand, jobs.graph.outputs.values())),
        nodes=jobs.count,
        bound_ns=step_bound(jobs, device),
        reasons=_stream_reasons(resources),
    )


def _stream_reasons(resources: Resources) -> dict[str, str]:
    reasons = {}
    for job in resources.jobs.order:
        reasons[job.name] = resources.schedule.plan.why(job)
        for slot, body in zip(job.node.op.subgraphs, job.bodies, strict=False):
            reasons |= {f"{job.name}/{slot}/{name}": reason for name, reason in body.reasons.items()}
    return reasons


def build(
    graph: Graph, device: Device, options: BuildOptions, observe: Observer = unobserved, *, is_part: bool = False
) -> Model:
    """Lower a graph to the task lists that `device` runs."""
    resources = assign_resources(graph, device, options, observe, is_part=is_part)
    jobs, memory = resources.jobs, resources.memory
    resources.require_fit(device)
    program, inputs, outputs = generate_program(jobs, resources.schedule, memory, device, options)
    require_within_limits(program, device)
    model = Model(
        name=graph.name,
        device=device,
        options=options,
        program=program,
        inputs=inputs,
        outputs=outputs,
        nodes=jobs.count,
        step_bound_ns=step_bound(jobs, device, options),
        activations_bound=memory.peak.size,
        rewrites=dict(resources.rewrites),
        conversions=tuple(
            Converted(job.name, op.type_name, op.why, job.demand.duration)
            for job in jobs.order
            if isinstance(op := job.node.op, Conversion)
        ),
        stream_reasons=_stream_reasons(resources),
        weights=tuple(memory.preloaded.values()),
    )
    observe("tasks", model)
    return model
