"""First-fit placement of offsets, in an order that improves from round to round."""

from collections.abc import Iterator, Sequence

import numpy as np

from npulab.compiler.build.memory.packing.problem import Packing
from npulab.simulator.program.tensors import Array


def place_in_gaps(sizes: Array, conflicts: Sequence[Array], order: Array) -> Packing:
    """Put each request, in `order`, at the lowest offset that is clear of the placed ones that it conflicts with."""
    starts, ends = np.zeros_like(sizes), np.zeros_like(sizes)
    for index in order:
        others = conflicts[index][starts[conflicts[index]].argsort()]  # one not yet placed is empty, at 0
        floors = np.concatenate(([0], np.maximum.accumulate(ends[others])))
        fits = np.append(starts[others] - floors[:-1] >= sizes[index], True)
        starts[index] = floors[fits.argmax()]
        ends[index] = starts[index] + sizes[index]
    return Packing(starts.tolist(), int(ends.max()))


def promote_misfits(sizes: Array, conflicts: Sequence[Array], bound: int) -> Iterator[Packing]:
    """A packing for each round. The largest requests go first, and those that ended above `bound` move ahead."""
    priority = sizes.astype(float)
    while True:
        packing = place_in_gaps(sizes, conflicts, np.argsort(-priority, kind="stable"))
        yield packing
        priority[packing.offsets + sizes > bound] *= 2
