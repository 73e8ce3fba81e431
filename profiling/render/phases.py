"""The bands that both timelines draw above the streams."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from npulab.profiling.run.control import passages


class Band(NamedTuple):
    track: str
    kind: str
    label: str
    start: int
    end: int


def bands(step: Mapping[str, Any]) -> Iterator[Band]:
    """From a row of the step trace. A model that takes no batches from a queue has no backward pass to speak of."""
    training = bool(step["get_next_ns"])
    start, forward, backward, end = (step[key] for key in ("start_ns", "fp_start_ns", "bp_end_ns", "end_ns"))
    if training and forward is not None and forward > start:
        yield Band("phases", "data wait", "data wait", start, forward)
    if forward is not None and backward is not None:
        yield Band("phases", "fp to bp", "fp → bp", forward, backward)
    if backward is not None and end > backward:
        yield Band("phases", "refresh", "refresh", backward, end)
    for number, (begin, length) in enumerate(zip(step["reduce_start_ns"], step["reduce_ns"], strict=True)):
        yield Band("reduces", "reduce", f"reduce {number}", begin, begin + length)


def control_bands(tasks: pa.Table) -> Iterator[Band]:
    """One for each time through a branch or loop in one rank's `tasks`. Those that overlap get a track each."""
    ends: list[int] = []
    for passage in passages(tasks):
        lane = next((lane for lane, end in enumerate(ends) if end <= passage.start), len(ends))
        ends[lane : lane + 1] = [passage.end]
        course, track = passage.course, "control flow" + (f" {lane + 1}" if lane else "")
        yield Band(
            track, "loop" if course.is_loop else "branch", f"{course.node}: {course}", passage.start, passage.end
        )
