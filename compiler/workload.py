"""The size of a language model's step, which its front end knows and its summary needs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """What one step of a language model does, in the terms of its throughput."""

    tokens: int
    flops: int
    gradient_bytes: int = 0
    """On each device."""
    devices: int = 1
    """How many devices share the tokens and the FLOPs."""
