"""Rules for ATen's ops that the exporter translates wrongly, or not at all.

A rule takes the op's arguments and computes its results by other ops, or returns `NotImplemented` to leave it alone.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch._decomp import decomposition_table

from npulab.simulator.errors import InputError

aten = torch.ops.aten
Tensor: TypeAlias = Any
Rule: TypeAlias = Callable[..., Any]


def avg_pool(rank: int, x: Tensor, window: Sequence[int], *rest: Any) -> Any:
    """Pool with a divisor, which the exporter ignores."""
    if len(rest) < 5 or rest[4] is None:
        return NotImplemented
    strides, pads, ceil_mode, _, divisor = rest
    y = getattr(aten, f"avg_pool{rank}d")(x, window, strides, pads, ceil_mode, False)
    for axis in range(-rank, 0):
        size, stride, pad = (each[axis % len(each)] for each in (window, strides or window, pads))
        starts = torch.arange(y.shape[axis]) * stride - pad
        y = y * ((starts + size).clamp(max=x.shape[axis]) - starts.clamp(min=0)).reshape(-1, *[1] * (-1 - axis))
    return y / divisor


def _scatter_mean(x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Any:
    if how != "mean":
        return NotImplemented
    counts = torch.zeros_like(x).scatter_add(axis, index, torch.ones_like(source))
    total = (x if include_self else x.masked_fill(counts > 0, 0)).scatter_add(axis, index, source)
    return total.div((counts + include_self).clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")


def _scatter_part(scatter: Rule, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Any:
    """Scatter only as much of the source as there are indices, as PyTorch does."""
    if source.shape == index.shape:
        return NotImplemented
    return scatter(x, axis, index, source[tuple(map(slice, index.shape))])


def _either(a: Any, b: Any, **_: Any) -> Any:
    return a | b if torch.result_type(a, b) == torch.bool else NotImplemented


def _without_replacement(odds: Tensor, count: int, replacement: bool = False, **_: Any) -> Any:
    """Draw without replacement: each class waits for an exponential time, and the first to arrive are taken."""
    return NotImplemented if replacement else (odds / -torch.rand_like(odds).log()).topk(count).indices


def _unscaled_product(product: Rule, _: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Leave out an addend that is scaled by 0, since it may hold anything, NaN too."""
    return product(left, right) * alpha if beta == 0 else NotImplemented


def _log1p(x: Tensor) -> Tensor:
    """Return log(1 + x) in Kahan's way: the rounding of 1 + x cancels in the quotient."""
    kept = (1 + x) - 1
    return torch.where(kept == 0, x, (1 + x).log() * torch.where(kept == x, 1, x / kept))


def _expm1(x: Tensor) -> Tensor:
    """Return exp(x) - 1. Near 0, tanh keeps the digits that the difference loses."""
    return torch.where(x.abs() < 1, (x / 2).tanh() * (x.exp() + 1), x.exp() - 1)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + _log1p(torch.where(a == b, 0, -(a - b).abs()).exp())


def _unsigned_shift(shift: Rule, x: Tensor, by: Any) -> Any:
    return shift(x.int(), by).to(x.dtype) if x.dtype == torch.uint8 else NotImplemented


def _squeeze(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    """Squeeze those of `axes` that have the size 1, and keep the others."""
    gone = {axis % max(x.ndim, 1) for axis in ([axes] if isinstance(axes, int) else axes)}
    return x.view([size for axis, size in enumerate(x.shape) if axis not in gone or size != 1])


def _split(x: Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Split by slices. The exporter would make a sequence, which only the host can hold."""
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[axis] - start) for start in range(0, max(x.shape[axis], 1), max(sizes, 1))]
    return [x.narrow(axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _as_strided(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    """Put `x` in its memory's order first, since the exporter takes it to lie row by row, from the start."""
    in_memory = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    start = 0 if offset is None else offset - x.storage_offset()
    end = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not in_memory.is_contiguous() or start < 0 or end >= max(x.numel(), 1):
        raise InputError("as_strided reads memory outside of its tensor, which an export does not hold")
    return aten.as_strided(in_memory.reshape(math.prod(x.shape)), shape, strides, start)


def _embedding_renorm(table: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    norms = torch.linalg.vector_norm(table, order, dim=1)
    is_used = torch.zeros_like(norms).scatter(0, indices.flatten().long(), 1.0) > 0
    return table.mul_(torch.where(is_used & (norms > most), most / (norms + 1e-7), 1).unsqueeze(1))


def distances(left: Tensor, right: Tensor, order: float, _: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(left.unsqueeze(-2) - right.unsqueeze(-3), order, dim=-1)


def weight_norm(direction: Tensor, length: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    norm = direction.square().sum([other for other in range(direction.ndim) if other != axis], keepdim=True).sqrt()
    return direction * (length / norm), norm


def _fake_quantize(x: Tensor, scale: float, zero: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    steps = torch.round(x * (1 / scale)) + zero
    return (steps.clamp(low, high) - zero) * scale, (steps >= low) & (steps <= high)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """Multiply three operands as an einsum. `axes` lists those that each lacks, and then those to sum over."""
    letters = "abcdefgh"[: a.ndim + len(axes[0])]
    *terms, result = ("".join(each for at, each in enumerate(letters) if at not in lacking) for lacking in axes[:4])
    return torch.einsum(f"{','.join(terms)}->{result}", a, b, c)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Scatter by a running count. The exporter would list the mask's places, whose number only the host knows."""
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].reshape(x.shape), x)


def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    taken = mask.expand_as(grad).flatten()
    places = (taken.cumsum(0) - 1).clamp(min=0)
    return grad.new_zeros(math.prod(shape)).scatter_add(0, places, grad.flatten().masked_fill(~taken, 0)).reshape(shape)


def _sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    """Sort stably by a plain sort, which becomes ONNX's TopK and so keeps equal elements in order."""
    return tuple(aten.sort.default(x, dim, descending))


MISTRANSLATED: dict[Any, Rule] = {
    **{getattr(aten, f"avg_pool{rank}d").default: partial(avg_pool, rank) for rank in (2, 3)},
    aten.scatter_reduce.two: _scatter_mean,
    aten.multinomial.default: _without_replacement,
    aten.addmm.default: partial(_unscaled_product, aten.mm),
    aten.baddbmm.default: partial(_unscaled_product, aten.bmm),
    aten.log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.logaddexp.default: _logaddexp,
    **{op: partial(_unsigned_shift, op) for op in (aten.__lshift__.Scalar, aten.__rshift__.Scalar)},
}
"""Rules for the ops that would give wrong values in any export."""
CORRECTIONS: dict[Any, Rule] = {
    **MISTRANSLATED,
    # The exporter makes up the total weight, by which the backward op divides.
    **{op: decomposition_table[op] for op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)},
    **dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys((aten.split.Tensor, aten.unsafe_split.Tensor), _split),
    **dict.fromkeys((aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default), _split),
    **{op: partial(_scatter_part, op) for op in (aten.scatter.src, aten.scatter_add.default)},
    aten.add.Tensor: _either,
    aten.as_strided.default: _as_strided,
    aten.embedding_renorm_.default: _embedding_renorm,
    aten._cdist_forward.default: distances,
    aten._weight_norm_interface.default: weight_norm,
    aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
    aten._trilinear.default: _trilinear,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.sort.stable: _sort,
    aten.randperm.default: lambda count, **_: torch.rand(count).argsort(),
}
