"""What a file keeps of a compiled model."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, InstanceOf

from npulab.compiler.graph import Weight
from npulab.compiler.model.host_plan import HostPlan
from npulab.compiler.options import BuildOptions
from npulab.compiler.tensorflow_parts import Pipeline
from npulab.compiler.workload import Workload
from npulab.simulator.engine.overflow import Overflow
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.tasks import Operand, Program


@dataclass(frozen=True)
class Port:
    """A model input or output, and where the host puts or finds it."""

    name: str
    operand: Operand
    index_limit: int | None = None
    """The length of the table that the input indexes, if it does, so that valid inputs can be made up."""


@dataclass(frozen=True)
class Converted:
    """A change of dtype or layout that is left for run time."""

    task: str
    op: str
    why: str
    solo_ns: int


@dataclass(frozen=True, eq=False, repr=False)
class ModelRecord:
    """The stored form of every kind of `Model`, which explains the fields. Those of other kinds are left empty."""

    name: str
    device: Device
    options: BuildOptions
    program: Program
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: int
    step_bound_ns: int
    activations_bound: int
    rewrites: dict[str, int] = field(default_factory=dict)
    conversions: tuple[Converted, ...] = ()
    stream_reasons: dict[str, str] = field(default_factory=dict)
    made_by: dict[str, str] = field(default_factory=dict)
    gears: tuple["ModelRecord", ...] = ()
    submodels: tuple["ModelRecord", ...] = ()
    plan: HostPlan | None = None
    pipeline: Pipeline | None = None
    saved_overflows: tuple[Overflow, ...] = ()
    workload: Workload | None = None
    weights: Annotated[tuple[InstanceOf[Weight], ...], Field(exclude=True)] = field(default=())
