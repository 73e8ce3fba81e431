"""Cuts logical streams into physical ones, which hold only so many tasks."""

from collections.abc import Sequence

from npulab.compiler.build.bundles import Bundle
from npulab.simulator.tasks import Collective, Record, Signal, Task, Wait

RESERVED_SLOTS = 27
"""Kept free in each stream, for the runtime and for the events that link its parts."""


def split_streams(
    logical: Sequence[Sequence[Bundle]], task_slots: int, events: int, *, loops: bool
) -> tuple[tuple[tuple[Task, ...], ...], int]:
    """The physical streams, and how many events there now are. If the device `loops`, no launch parts two steps."""
    physical: list[list[Task]] = [[] for _ in logical]

    def link(earlier: int, later: int) -> None:
        nonlocal events
        name = f"stream {earlier} -> stream {later}"
        physical[earlier].append(Record(Signal.EVENT, events, name))
        physical[later].append(Wait(Signal.EVENT, events, name))
        events += 1

    for first, bundles in enumerate(logical):
        current, used = first, 0
        for bundle in bundles:
            slots = sum(map(_slots, bundle))
            if used and used + slots + RESERVED_SLOTS > task_slots:
                physical.append([])
                link(current, len(physical) - 1)
                current, used = len(physical) - 1, 0
            physical[current] += bundle
            used += slots
        if loops and first == 0 and current != first:  # the step must end on the stream that starts the next
            closing = [task for task in bundles[-1] if not isinstance(task, Wait)]
            del physical[current][-len(closing) :]
            link(current, first)
            physical[first] += closing
    return tuple(map(tuple, physical)), events


def _slots(task: Task) -> int:
    match task:
        case Wait(Signal.EVENT):  # it waits, and then resets
            return 2
        case Collective():  # it posts a notify, waits for its peers', and runs
            return 3
    return 1
