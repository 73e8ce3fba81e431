"""The choices that a user makes for a build."""

from dataclasses import dataclass
from enum import StrEnum


class StreamPolicy(StrEnum):
    AUTO = "auto"
    ENGINE = "engine"
    SINGLE = "single"


class MemoryPolicy(StrEnum):
    PACKED = "packed"
    BLOCKS = "blocks"
    UNSHARED = "unshared"


class ConstantLifetime(StrEnum):
    MODEL = "model"
    RUNTIME = "runtime"


@dataclass(frozen=True)
class BuildOptions:
    streams: StreamPolicy = StreamPolicy.AUTO
    memory: MemoryPolicy = MemoryPolicy.PACKED
    constants: ConstantLifetime = ConstantLifetime.MODEL
    fallback: bool = True
    fp_point: str | None = None
    bp_point: str | None = None
