"""The buffers of one pool, packed."""

from collections.abc import Sequence
from dataclasses import dataclass

from npulab.compiler.build.memory.lifetimes import Buffer, Peak, find_peak
from npulab.compiler.build.memory.packing import Packing, pack
from npulab.compiler.build.schedule.events import Schedule
from npulab.compiler.options import BuildOptions


@dataclass(frozen=True)
class Arena:
    buffers: Sequence[Buffer]
    packing: Packing
    peak: Peak


def pack_arena(buffers: Sequence[Buffer], schedule: Schedule, options: BuildOptions) -> Arena:
    return Arena(buffers, pack(buffers, options.memory, options.effort), find_peak(buffers, schedule))
