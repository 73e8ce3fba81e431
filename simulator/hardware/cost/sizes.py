"""Work that depends on a small value which only a run knows, inside buffers that were planned for the largest."""

from dataclasses import replace

import numpy as np

from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass, Work
from npulab.simulator.units import ceil_div


def at_size(work: Work, sizes: Array | None = None) -> Work:
    """The work that is left once the operand `sized_by` holds `sizes`.

    Where those are unknown, a cache is taken to be full, and tokens to be spread evenly over the experts.
    """
    if work.sized_by is None:
        return work
    sized = _at_lengths(work, sizes) if work.op_class is OpClass.ATTENTION else _at_counts(work, sizes)
    return replace(sized, sized_by=None)


def _at_lengths(work: Work, lengths: Array | None) -> Work:
    """Attention on keys and values of the mean length."""
    q, k, v, *others = work.inputs
    if lengths is None or not lengths.size:
        lengths = np.array([k.shape[2]])
    visible = q.shape[2] - 1 + work.reach if work.reach else k.shape[2]
    length = ceil_div(int(np.clip(lengths, 0, min(visible, k.shape[2])).sum()), lengths.size)
    k, v = (each.with_shape((*each.shape[:2], length, each.shape[3])) for each in (k, v))
    return replace(work, inputs=(q, k, v, *others))


def _at_counts(work: Work, counts: Array | None) -> Work:
    """A product for each expert that has rows, each on an even share of them."""
    (x, matrices, *_), (result,) = work.inputs, work.outputs
    busy = max(1, min(x.shape[0], matrices.shape[0]) if counts is None else int(np.count_nonzero(counts)))

    def shared(rows: TensorType) -> TensorType:
        return rows.with_shape((busy, ceil_div(rows.shape[0], busy), rows.shape[1]))

    read = matrices.with_shape((busy, *matrices.shape[1:]))
    return replace(work, inputs=(shared(x), read), outputs=(shared(result),))
