"""From a schedule to the streams that the device runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npulab.compiler.build.bundles import lay_out
from npulab.compiler.build.events import Schedule
from npulab.compiler.build.marks import Entry
from npulab.compiler.build.splitting import split_streams
from npulab.compiler.options import BuildOptions
from npulab.simulator.device import Device
from npulab.simulator.tasks import Task

TO_DEVICE, TO_HOST = HOST_NOTIFIES = range(2)
"""The notifies by which host and device hand each other the inputs' and outputs' buffers."""


@dataclass(frozen=True)
class PhysicalStreams:
    tasks: tuple[tuple[Task, ...], ...]
    events: int
    notifies: int


def physical_streams(
    schedule: Schedule,
    tasks_of: Callable[[Entry], Sequence[Task]],
    device: Device,
    options: BuildOptions,
    *,
    loops: bool,
) -> PhysicalStreams:
    """If the device `loops`, no launch parts two steps."""
    tasks, events = split_streams(lay_out(schedule, tasks_of), device.limits.task_slots, schedule.events, loops=loops)
    return PhysicalStreams(tasks, events, len(HOST_NOTIFIES))
