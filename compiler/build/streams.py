"""Stream plans: the order of the jobs, the stream of each, and the reason for it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.build.wishes import StreamRequests, engine_of
from npulab.compiler.directives.streams import Attachment, StreamEngine
from npulab.simulator.errors import InputError

MAIN = 0
"""The lane that becomes stream 0, if any job is on it."""


class StreamSlot(NamedTuple):
    lane: Hashable
    """A stream that has no number yet."""
    reason: str


@dataclass(frozen=True)
class StreamPlan:
    order: tuple[Job, ...]
    """A topological order, which each stream follows."""
    stream: Mapping[Job, int]
    reason: Mapping[Job, str]
    wishes: StreamRequests

    @classmethod
    def of(cls, order: Sequence[Job], seats: Mapping[Job, StreamSlot], wishes: StreamRequests) -> "StreamPlan":
        """Number the lanes without gaps, the side streams last. Stream 0 starts and ends the step."""
        seats = dict(seats)
        for job, attachment in wishes.attached.items():
            seats[job] = attached(attachment)
        for job, leader in wishes.leaders.items():
            seats[job] = StreamSlot(seats[leader].lane, f"it was asked to stay with its producer {leader.name!r}")

        def rank(job: Job) -> tuple[bool, ...]:
            return seats[job].lane in side, seats[job].lane != MAIN, engine_of(job) is not StreamEngine.AI_CORE

        side = {seats[job].lane for job in wishes.attached}
        numbers: dict[Hashable, int] = {MAIN: 0} if all(seat.lane in side for seat in seats.values()) else {}
        for job in sorted(order, key=rank):
            numbers.setdefault(seats[job].lane, len(numbers))
        stream = {job: numbers[seats[job].lane] for job in order}
        return cls(tuple(order), stream, {job: seats[job].reason for job in order}, wishes)


def labelled(label: str) -> StreamSlot:
    return StreamSlot(("label", label), f"its label {label!r}")


def attached(attachment: Attachment) -> StreamSlot:
    return StreamSlot(("attached", attachment.key), f"it is attached to the side stream {attachment.key!r}")


def grouped(group: str, lane: Hashable) -> StreamSlot:
    """For a member of `group` that would otherwise be on `lane`."""
    return StreamSlot(("group", group, lane), f"its parallel group {group!r}")


def single_stream(jobs: Jobs, wishes: StreamRequests) -> StreamPlan:
    if wishes.labels:
        job, label = next(iter(wishes.labels.items()))
        raise InputError(
            f"{job.name!r} has the stream label {label!r}, but --streams single allows only one stream; "
            "drop the label, or use auto or engine"
        )
    return StreamPlan.of(jobs.order, dict.fromkeys(jobs.order, StreamSlot(MAIN, "there is only one stream")), wishes)
