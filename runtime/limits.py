"""Refuses a full run that could only end with the process killed."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from npulab.compiler.model import Model
from npulab.simulator.errors import InputError
from npulab.simulator.units import format_bytes

_CONTAINER_CAPS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_host_memory(models: Sequence[Model]) -> None:
    """For one model on each rank."""
    require_room(sum(region.size for model in models for region in model.program.regions))


def require_room(need: int) -> None:
    if need > (have := min(_memory_caps(), default=need)):
        raise InputError(
            f"a full run keeps {format_bytes(need)} of device memory in this computer's, of which it may use "
            f"{format_bytes(have)}; try --timing-only, which keeps none"
        )


def _memory_caps() -> Iterator[int]:
    """The computer's, the process's and the container's."""
    if sys.platform == "win32":
        return
    import resource

    yield os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield cap
    for file in _CONTAINER_CAPS:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            yield int(file.read_bytes())
