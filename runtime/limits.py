"""Refuses a full run that could only end with the process killed."""

import os
from collections.abc import Sequence

from npulab.compiler.model import Model
from npulab.simulator.errors import InputError
from npulab.simulator.units import format_bytes


def require_host_memory(models: Sequence[Model]) -> None:
    """For one model on each rank."""
    require_room(sum(region.size for model in models for region in model.program.regions))


def require_room(need: int) -> None:
    if hasattr(os, "sysconf") and need > (have := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise InputError(
            f"a full run keeps {format_bytes(need)} of device memory in this computer's {format_bytes(have)}; "
            "try --timing-only, which keeps none"
        )
