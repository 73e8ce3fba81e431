"""The directives' `[streams]` section. A key of a table, or an item of a list, is a pattern for the names of nodes."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from npulab.compiler.directives.section import Section
from npulab.simulator.program.tasks import Signal

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0, strict=True)]


class StreamEngine(StrEnum):
    """The engines that streams are assigned by, in falling priority. Cube and vector kernels are both AI Core's."""

    AI_CORE = "ai_core"
    COLLECTIVE = "collective"
    CPU = "cpu"
    COPY = "copies"


class StreamsPerEngine(Section):
    ai_core: Count = 1
    cpu: Count = 1
    copies: Count = 1


class Attachment(Section):
    key: Name
    """Nodes with equal keys share one side stream."""
    signal: Signal = Signal.EVENT


class Unsupported(StrEnum):
    """What becomes of a super kernel's scope that holds a node which is no AI Core kernel."""

    CUT = "cut"
    BYPASS = "bypass"
    ABORT = "abort"


class StreamDirectives(Section):
    labels: dict[str, Name] = Field(default_factory=dict)
    """The label of nodes. Each label is one stream, which runs nothing else."""
    groups: dict[str, Name] = Field(default_factory=dict)
    """The nodes of a group that would share a stream move to a new one."""
    with_producer: tuple[str, ...] = ()
    """Nodes that join the stream of their only producer."""
    attached: dict[str, Attachment] = Field(default_factory=dict)
    together: dict[str, Name] = Field(default_factory=dict)
    """A long stream is not split between two nodes that are given the same name here."""
    super_kernels: dict[str, Name] = Field(default_factory=dict)
    unsupported: Unsupported = Unsupported.CUT
    signal: Signal = Signal.EVENT
    """What orders one stream after another."""
    max_streams: Count = 64
    """How many streams `auto` may spread kernels over."""
    per_engine: StreamsPerEngine = StreamsPerEngine()
    force_attach: tuple[str, ...] = ()
    """Nodes whose partitions take a predecessor's stream whatever its engine, under `--streams engine`."""
    overlap_all_reduce: bool = True
    """Whether what follows a bucket of gradients moves to another stream, under `--streams engine`."""
