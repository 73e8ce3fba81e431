"""The builder. Each stage takes what it needs and returns a frozen result."""

from npulab.compiler.build.aliases import find_aliases
from npulab.compiler.build.arenas import pack_arena
from npulab.compiler.build.auto import fastest_schedule
from npulab.compiler.build.bounds import step_bound
from npulab.compiler.build.copies import isolate_outputs, isolate_writers
from npulab.compiler.build.fit import require_fit, require_own_kernels, require_within_limits
from npulab.compiler.build.jobs import make_jobs
from npulab.compiler.build.memory import activation_buffers, plan_memory
from npulab.compiler.build.program import generate_program
from npulab.compiler.graph import Graph
from npulab.compiler.model import Converted, Model
from npulab.compiler.ops.conversions import Conversion
from npulab.compiler.options import BuildOptions
from npulab.compiler.passes.pipeline import optimise
from npulab.simulator.device import Device


def build(graph: Graph, device: Device, options: BuildOptions) -> Model:
    """Lower a graph to the task lists that `device` runs."""
    optimised = optimise(graph, options)
    graph = isolate_outputs(isolate_writers(optimised.graph))
    if not options.fallback:
        require_own_kernels(graph)
    aliases = find_aliases(graph)
    jobs = make_jobs(graph, aliases, device)
    schedule = fastest_schedule(jobs, device, options)
    activations = pack_arena(activation_buffers(jobs, schedule, device, options), schedule, options)
    memory = plan_memory(jobs, schedule, activations, device, options)
    require_fit(memory, device)
    program, inputs, outputs = generate_program(jobs, schedule, memory, device, options)
    require_within_limits(program, device)
    return Model(
        name=graph.name,
        device=device,
        options=options,
        program=program,
        inputs=inputs,
        outputs=outputs,
        nodes=len(jobs.order),
        step_bound_ns=step_bound(jobs, device),
        activations_bound=memory.peak.size,
        rewrites=dict(optimised.rewrites),
        conversions=tuple(
            Converted(job.name, op.type_name, op.why, job.demand.duration)
            for job in jobs.order
            if isinstance(op := job.node.op, Conversion)
        ),
        weights=tuple(memory.preloaded.values()),
    )
