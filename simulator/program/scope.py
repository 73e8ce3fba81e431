"""Where in a model a node or a task belongs."""

from dataclasses import dataclass, replace
from enum import StrEnum


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTE = "recompute"
    OPTIMIZER = "optimizer"


@dataclass(frozen=True, slots=True)
class Scope:
    module: str = ""
    """The module's path, as in `encoder.layer.3.attention`."""
    layer: int | None = None
    phase: Phase = Phase.FORWARD

    def in_phase(self, phase: Phase) -> "Scope":
        return replace(self, phase=phase)
