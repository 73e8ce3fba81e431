"""`npulab.estimate`."""

from dataclasses import dataclass
from typing import Unpack

from npulab.api.options import CompileOptions, build_options, device_of, require_known, shapes_of
from npulab.api.sources import ModelLike, open_model, static_graph
from npulab.api.stages import Stages
from npulab.compiler.build import assign_resources
from npulab.compiler.build.budget import MemoryLimitError
from npulab.compiler.build.fit import OutOfMemoryError
from npulab.compiler.model import MemoryUse, Model, memory_use
from npulab.compiler.options import BuildOptions
from npulab.simulator.device import Device
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import Role


@dataclass(frozen=True)
class Estimate:
    model: str
    device: Device
    memory: MemoryUse
    graph_bytes: int
    """In all pools, without the variables."""
    problem: str | None
    """Why the model does not fit, if it does not."""

    @property
    def fits(self) -> bool:
        return self.problem is None


def estimate(model: ModelLike, **options: Unpack[CompileOptions]) -> Estimate:
    """Whether a model will fit its device. It plans streams and memory, but makes no tasks and reads no weights."""
    return estimate_observed(model, Stages(), options)


def estimate_observed(model: ModelLike, observe: Stages, options: CompileOptions) -> Estimate:
    require_known(options)
    device, chosen, source = device_of(options), build_options(options, BuildOptions()), open_model(model, options)
    if isinstance(source, Model):
        raise InputError(f"{source.name!r} is already compiled, so it fits; `npulab inspect` gives its memory")
    graph = static_graph(source, shapes_of(options), options, "an estimate")
    observe("import", graph)
    resources = assign_resources(graph, device, chosen, observe)
    memory, problem = resources.memory, None
    try:
        resources.require_fit(device)
    except (MemoryLimitError, OutOfMemoryError) as error:
        problem = str(error)
    total = sum(region.size for region in memory.regions if region.role is not Role.VARIABLE)
    return Estimate(graph.name, device, memory_use(memory.regions, memory.peak.size), total, problem)
