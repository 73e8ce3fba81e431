"""`npulab.estimate`."""

from dataclasses import dataclass
from typing import Unpack

from npulab.api.options import Request, read_options
from npulab.api.sources import ModelLike, open_model, static_graph
from npulab.api.stages import Stages
from npulab.compiler.build import assign_resources
from npulab.compiler.build.memory import MemoryLimitError
from npulab.compiler.build.memory.fit import OutOfMemoryError
from npulab.compiler.model import MemoryUse, Model, memory_use
from npulab.compiler.passes.pipeline import optimise
from npulab.options import Options
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Role


@dataclass(frozen=True)
class Estimate:
    model: str
    device: Device
    memory: MemoryUse
    graph_bytes: int
    """The bytes in all pools, without the variables."""
    problem: str | None
    """Why the model does not fit, if it does not."""

    @property
    def fits(self) -> bool:
        return self.problem is None

    def __bool__(self) -> bool:
        return self.fits


def estimate(model: ModelLike, **options: Unpack[Options]) -> Estimate:
    """Whether a model will fit its device. It plans streams and memory, but makes no tasks and reads no weights."""
    return estimate_observed(model, Stages(), read_options(options))


def estimate_observed(model: ModelLike, observe: Stages, request: Request) -> Estimate:
    device, chosen, source = request.device, request.build_options(), open_model(model, request)
    if isinstance(source, Model):
        raise InputError(f"{source.name!r} is already compiled, so it fits; `npulab inspect` gives its memory")
    graph = static_graph(source, request, "an estimate")
    observe("import", graph)
    resources = assign_resources(optimise(graph, chosen, observe).graph, device, chosen, observe)
    memory, problem = resources.memory, None
    try:
        resources.require_fit(device)
    except (MemoryLimitError, OutOfMemoryError) as error:
        problem = str(error)
    total = sum(region.size for region in memory.regions if region.role is not Role.VARIABLE)
    return Estimate(graph.name, device, memory_use(memory.regions, memory.peak.size), total, problem)
