"""The data of a compiled model: what a build gives, and a file keeps."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, InstanceOf

from npulab.compiler.graph import Weight
from npulab.compiler.model.host_plan import HostPlan
from npulab.compiler.ops.precision import overflows_in
from npulab.compiler.options import BuildOptions
from npulab.compiler.tensorflow_parts import Pipeline
from npulab.simulator.engine.overflow import Overflow
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Operand, Program


@dataclass(frozen=True)
class Port:
    """A model input or output, and where the host puts or finds it."""

    name: str
    operand: Operand
    index_limit: int | None = None
    """If the input indexes a table, how long that is, so that valid inputs can be made up."""


@dataclass(frozen=True)
class Converted:
    """A change of dtype or layout that is left for run time."""

    task: str
    op: str
    why: str
    solo_ns: int


@dataclass(frozen=True, eq=False, repr=False)
class ModelRecord:
    name: str
    device: Device
    options: BuildOptions
    program: Program
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: int
    """How many nodes of the optimised graph compute something."""
    step_bound_ns: int
    activations_bound: int
    rewrites: dict[str, int] = field(default_factory=dict)
    """How many places each pass changed."""
    conversions: tuple[Converted, ...] = ()
    stream_reasons: dict[str, str] = field(default_factory=dict)
    """Why each task is on its stream."""
    made_by: dict[str, str] = field(default_factory=dict)
    """From `npulab atc`: its command line, its version and the source's framework."""
    gears: tuple["ModelRecord", ...] = ()
    submodels: tuple["ModelRecord", ...] = ()
    host: HostPlan | None = None
    """With gears or a plan for the host, `program` has no tasks. It holds all that they share."""
    pipeline: Pipeline | None = None
    """What makes some of its inputs afresh for each step, unless the caller gives them."""
    saved_overflows: tuple[Overflow, ...] = ()
    """Those that came to light when its weights were written to a file."""
    weights: Annotated[tuple[InstanceOf[Weight], ...], Field(exclude=True)] = field(default=())
    """The values of `program.preloaded`."""

    @property
    def overflows(self) -> list[Overflow]:
        """The large constants that its precision cannot hold, as far as its weights have been read."""
        return [*self.saved_overflows, *overflows_in(self.weights)]
