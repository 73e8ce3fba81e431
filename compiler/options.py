"""The choices that a user makes for a build."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from npulab.compiler.directives import Directives

MAX_EFFORT = 1000


class StreamPolicy(StrEnum):
    AUTO = "auto"
    ENGINE = "engine"
    SINGLE = "single"


class MemoryPolicy(StrEnum):
    PACKED = "packed"
    BLOCKS = "blocks"
    UNSHARED = "unshared"


class Precision(StrEnum):
    KEEP = "keep"
    FP16 = "fp16"
    BF16 = "bf16"
    MIXED = "mixed"


class ConstantLifetime(StrEnum):
    MODEL = "model"
    RUNTIME = "runtime"


@dataclass(frozen=True)
class MemoryLimit:
    """For the activations: in bytes, or as a multiple of what they need on one stream. With neither, there is none."""

    size: int | None = None
    ratio: float | None = None


@dataclass(frozen=True)
class BuildOptions:
    streams: StreamPolicy = StreamPolicy.AUTO
    memory: MemoryPolicy = MemoryPolicy.PACKED
    constants: ConstantLifetime = ConstantLifetime.MODEL
    fallback: bool = True
    fp_point: str | None = None
    bp_point: str | None = None
    precision: Precision = Precision.KEEP
    keep_dtype: tuple[str, ...] = ()
    """Patterns for the names of nodes that `precision` leaves as they are."""
    disabled_passes: tuple[str, ...] = ()
    memory_limit: MemoryLimit | None = None
    """None leaves it to the stream policy."""
    effort: int = 1
    """How much search `auto` and `packed` may do. It counts work, so that builds stay deterministic."""
    directives: Directives = field(default_factory=Directives)


def for_part(options: BuildOptions) -> BuildOptions:
    """For a part of a model that is built by itself, without what only makes sense for the whole."""
    limit = options.memory_limit
    return replace(options, fp_point=None, bp_point=None, memory_limit=None if limit and limit.size else limit)
