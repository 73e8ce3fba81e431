"""The operands of an attention kernel in a table, as [batch, heads, sequence, depth] whichever way they lay."""

from dataclasses import replace

from npulab.profiling.calibration.op_classes import UnknownKernelError
from npulab.simulator.program.tensors import TensorType
from npulab.simulator.program.work import Work

MOST_HEADS = 256
"""The most heads that a kernel is taken to have. A longer axis is a sequence."""
_COMPRESSED_MASK = (2048, 2048)
"""CANN's kernels take a triangle of this size, however long the sequence, where they skip blocks."""
_STATISTICS_WIDTH = 8


def by_head(work: Work, batch: int) -> Work:
    """The work with its operands by head. A `batch` above 0 says they are packed, or [batch, sequence, heads, …]."""
    results = sorted(work.outputs, key=lambda each: each.rank < 3 or each.shape[-1] == _STATISTICS_WIDTH)
    work = replace(work, outputs=tuple(results))  # CANN lists the statistics before the result
    if batch:
        inputs, outputs = (tuple(_of_batch(each, batch) for each in side) for side in (work.inputs, work.outputs))
        return replace(work, inputs=inputs, outputs=outputs)
    name = work.op_type.lower()
    if len(work.inputs) < 3 or not work.outputs or not ("flash" in name or "infer" in name):
        return work
    others = (*work.inputs[3:], *work.outputs)
    statistics = next((each for each in others if _is_statistics(each)), None)
    q, k, v = _by_statistics(work, statistics) if statistics else _by_sizes(work)
    result, *rest = work.outputs
    return replace(
        work,
        inputs=(q, k, v, *work.inputs[3:]),
        outputs=(result.with_shape((*q.shape[:-1], v.shape[-1])), *rest),
        causal=work.causal or any(each.shape == _COMPRESSED_MASK and each.dtype.itemsize == 1 for each in others),
    )


def _of_batch(tensor: TensorType, batch: int) -> TensorType:
    match tensor.shape:
        case (tokens, heads, depth) if tokens >= batch:
            return tensor.with_shape((batch, heads, tokens // batch, depth))
        case (own_batch, sequence, heads, depth):
            return tensor.with_shape((own_batch, heads, sequence, depth))
    return tensor


def _is_statistics(tensor: TensorType) -> bool:
    """Whether a tensor is what a training kernel keeps of each query's softmax: its maximum or sum, by head."""
    return tensor.rank == 4 and tensor.shape[-1] == _STATISTICS_WIDTH and tensor.dtype.name == "float32"


def _by_statistics(work: Work, statistics: TensorType) -> list[TensorType]:
    (batch, heads, queries, _), (q, k, v) = statistics.shape, work.inputs[:3]
    if q.shape[:3] == (batch, heads, queries) and q.rank == 4:
        return [q, k, v]
    if q.size and k.size and q.rank == k.rank > 2 and q.shape[:2] in ((batch, queries), (queries, batch)):
        keys, depth = k.shape[q.shape[:2] == (batch, queries)], q.size // max(batch * heads * queries, 1)
        if key_heads := k.size // max(batch * keys * depth, 1):
            keyed = (batch, key_heads, keys)
            return [
                q.with_shape((batch, heads, queries, depth)),
                *(each.with_shape((*keyed, each.size // (batch * key_heads * keys))) for each in (k, v)),
            ]
    raise UnknownKernelError("its shapes do not show how its heads lie")


def _by_sizes(work: Work) -> list[TensorType]:
    q, k, _ = factors = work.inputs[:3]
    if q.rank == k.rank == 4 and q.shape[0] == k.shape[0]:
        return [_of_batch(each, 1) if k.shape[1] > MOST_HEADS else each for each in factors]
    if q.rank == k.rank == 3 and q.shape[0] == k.shape[0] <= MOST_HEADS:  # all heads side by side are as one deep one
        return list(factors)
    raise UnknownKernelError("its tokens are packed or paged, and it has no attribute batch to give their lengths")
