"""The builder. Each stage takes what it needs and returns a frozen result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from npulab.compiler.build.bounds import step_bound
from npulab.compiler.build.budget import MemoryLimitError, plan_within_limit
from npulab.compiler.build.events import Schedule
from npulab.compiler.build.fit import require_fit, require_own_kernels, require_within_limits, spare_hbm
from npulab.compiler.build.jobs import Jobs
from npulab.compiler.build.memory import MemoryPlan, plan_memory, reserved_bytes
from npulab.compiler.build.prepare import prepare_graph, prepare_jobs
from npulab.compiler.build.program import generate_program
from npulab.compiler.graph import Graph
from npulab.compiler.model import Converted, Model
from npulab.compiler.ops.conversions import Conversion
from npulab.compiler.options import BuildOptions, MemoryLimit, MemoryPolicy
from npulab.compiler.passes.pipeline import optimise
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


def assign_resources(graph: Graph, device: Device, options: BuildOptions, observe: Observer = unobserved) -> Resources:
    optimised = optimise(graph, options, observe)
    graph = prepare_graph(optimised.graph, options.directives.memory)
    observe("copies", graph)
    if not options.fallback:
        require_own_kernels(graph)
    jobs = prepare_jobs(graph, device, options.directives.memory, options.directives.kernels)
    observe("engines", jobs)
    plan = plan_within_limit(jobs, device, options, observe)
    memory = plan_memory(jobs, plan.schedule, plan.activations, device, options)
    room = plan.size + spare_hbm(memory, device)
    if 0 < room < plan.size and options.memory is MemoryPolicy.PACKED and not plan.shortfall:
        limit = MemoryLimit(room + reserved_bytes(jobs, plan.schedule, device, options))
        smaller = plan_within_limit(jobs, device, replace(options, memory_limit=limit))
        if not smaller.shortfall:  # the device is a limit too, and has its own error
            plan, memory = smaller, plan_memory(jobs, smaller.schedule, smaller.activations, device, options)
    resources = Resources(optimised.rewrites, jobs, plan.schedule, memory, plan.shortfall)
    observe("memory", resources)
    return resources


def build(graph: Graph, device: Device, options: BuildOptions, observe: Observer = unobserved) -> Model:
    """Lower a graph to the task lists that `device` runs."""
    resources = assign_resources(graph, device, options, observe)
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
        nodes=len(jobs.order),
        step_bound_ns=step_bound(jobs, device, options),
        activations_bound=memory.peak.size,
        rewrites=dict(resources.rewrites),
        conversions=tuple(
            Converted(job.name, op.type_name, op.why, job.demand.duration)
            for job in jobs.order
            if isinstance(op := job.node.op, Conversion)
        ),
        stream_reasons={job.name: resources.schedule.plan.why(job) for job in jobs.order},
        weights=tuple(memory.preloaded.values()),
    )
    observe("tasks", model)
    return model
