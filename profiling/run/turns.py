"""The passes of each micro-batch through a rank's chunks of the model, as its kernels show them."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.program.scope import Leg, Phase
from npulab.simulator.trace import records
from npulab.simulator.trace.rows import Kind

_TURN = ["rank", "step", "chunk", "micro_batch", "leg"]


class TimedPass(NamedTuple):
    rank: int
    step: int
    chunk: int
    micro_batch: int
    leg: Leg
    start: int
    end: int


def passes_in(tasks: pa.Table) -> list[TimedPass]:
    """The passes in `tasks`, by their start. A turn that goes forward and straight back is two."""
    return sorted(_passes(tasks), key=lambda each: each.start)


def _passes(tasks: pa.Table) -> Iterator[TimedPass]:
    kernels = tasks.select([*_TURN, "kind", "phase", "start_ns", "end_ns"]).filter(
        (pc.field("kind") == Kind.KERNEL) & pc.field("leg").is_valid() & pc.field("micro_batch").is_valid()
    )
    forward_end = pc.if_else(pc.equal(kernels["phase"], Phase.FORWARD.value), kernels["end_ns"], None)
    extremes = [("start_ns", "min"), ("forward_end", "max"), ("end_ns", "max")]
    turns = kernels.append_column("forward_end", forward_end).group_by(_TURN).aggregate(extremes)
    for *turn, leg, start, middle, end in records(turns, *_TURN, *(f"{name}_{how}" for name, how in extremes)):
        parts = [(Leg(leg), start, end)]
        if leg == Leg.BOTH:
            parts = [(Leg.FORWARD, start, middle or start), (Leg.BACKWARD, middle or start, end)]
        yield from (TimedPass._make((*turn, *part)) for part in parts if part[1] < part[2])
