"""The buffers that activations need, and when each is in use under any timing of the streams."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from npulab.compiler.build.copies import is_group
from npulab.compiler.build.events import Clock, Schedule
from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.graph import Value
from npulab.simulator.device import Device
from npulab.simulator.memory import ALIGNMENT
from npulab.simulator.units import round_up

TRANSFER_UNIT = 32


def block_size(nbytes: int, device: Device) -> int:
    """Kernels move whole transfer units, and may run past the end of a tensor."""
    return round_up(round_up(nbytes, TRANSFER_UNIT) + device.memory.overrun_bytes, ALIGNMENT)


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """One tensor's block, or the adjacent blocks that a collective moves as one."""

    parts: Mapping[Value, int]
    """The offset of each owner in the buffer."""
    size: int
    first: int
    last: int
    """The positions in the schedule of its first write and its last use."""
    stream: int
    """The stream of its first write."""
    born: Clock
    """What has surely ended before any part is written."""
    done: Clock
    """Its last user on each stream."""
    writers: Sequence[Job]
    """The jobs that write its parts first."""
    users: Sequence[Job]
    """All that read or write it."""

    def precedes(self, later: "Buffer") -> bool:
        return all(map(int.__le__, self.done, later.born))


@dataclass(frozen=True)
class Peak:
    """The moment, in the schedule's order, at which the most bytes are live. No plan can be smaller."""

    size: int = 0
    node: str = ""
    live: tuple[Value, ...] = ()


def find_buffers(owners: Collection[Value], jobs: Jobs, schedule: Schedule, device: Device) -> list[Buffer]:
    """The buffers of `owners`, in the order of their first writes."""
    owner_of = jobs.aliases.owner
    users: defaultdict[Value, list[Job]] = defaultdict(list)
    group_of: dict[Value, tuple[Value, ...]] = {}
    for job in jobs.order:
        node = job.node
        for value in (*node.inputs, *node.outputs):
            users[owner_of[value]].append(job)
        if is_group(node):
            group = tuple(owner_of[value] for value in node.inputs)
            group_of |= dict.fromkeys(group, group)

    def buffer(group: Sequence[Value]) -> Buffer:
        *offsets, size = accumulate((block_size(owner.type.nbytes, device) for owner in group), initial=0)
        writers = sorted((jobs.of_node[owner.node] for owner in group), key=schedule.position.__getitem__)
        done = [-1] * schedule.streams
        using = [user for owner in group for user in users[owner]]
        for user in using:
            stream = schedule.plan.stream[user]
            done[stream] = max(done[stream], schedule.position[user])
        born = tuple(map(min, zip(*(schedule.clock[writer] for writer in writers), strict=True)))
        first, stream = schedule.position[writers[0]], schedule.plan.stream[writers[0]]
        return Buffer(
            dict(zip(group, offsets, strict=True)), size, first, max(done), stream, born, tuple(done), writers, using
        )

    groups = (group for owner in owners if (group := group_of.get(owner, (owner,)))[0] is owner)
    return sorted(map(buffer, groups), key=lambda buffer: buffer.first)


def find_peak(buffers: Sequence[Buffer], schedule: Schedule) -> Peak:
    change = [0] * (len(schedule.plan.order) + 1)
    for buffer in buffers:
        change[buffer.first] += buffer.size
        change[buffer.last + 1] -= buffer.size
    live = list(accumulate(change))
    position = live.index(max(live))
    tensors = tuple(owner for buffer in buffers if buffer.first <= position <= buffer.last for owner in buffer.parts)
    return Peak(live[position], schedule.plan.order[position].name, tensors)
