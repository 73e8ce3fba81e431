"""Rules for the ATen ops that the device has kernels for, and that the exporter would break into pieces."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decomposition_table
from torch.onnx.ops import symbolic_multi_out

from npulab.compiler.frontend.pytorch.corrections import CORRECTIONS, Rule, Tensor, avg_pool, distances, weight_norm
from npulab.compiler.graph.op import DEVICE_DOMAIN, Op
from npulab.compiler.ops.assertions import Assert
from npulab.compiler.ops.reduction import LogSoftmaxGrad, SafeSoftmax, SoftmaxGrad
from npulab.compiler.ops.training import RunningStatistics
from npulab.compiler.training.autodiff import Gradient
from npulab.compiler.training.fusion import DeferredGradient, Watched

aten = torch.ops.aten


def _device_op(kind: type[Op], operands: Sequence[Tensor], like: Sequence[Tensor], **attributes: Any) -> list[Tensor]:
    types = {"dtypes": [each.dtype for each in like], "shapes": [list(each.shape) for each in like]}
    return list(symbolic_multi_out(f"{DEVICE_DOMAIN}::{kind.__name__}", operands, attributes, version=1, **types))


def _gradients(forward: Rule, grad: Tensor, *operands: Tensor) -> list[Tensor]:
    """Return the gradients of `forward(*operands)` by the device's rules. Its kernel runs only if they read it."""
    own = [None if each is None else each.clone() for each in operands]  # one tensor may fill several places
    present = [each for each in own if each is not None]
    found = iter(_device_op(Gradient, [forward(*own), grad, *present], present))
    return [None if each is None else next(found) for each in own]


watched = torch.library.custom_op("npulab::watched", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
watched.register_fake(torch.empty_like)


def _like_operands(result: Tensor, grad: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in operands]


deferred_gradient = torch.library.custom_op(
    "npulab::deferred_gradient",
    _like_operands,
    mutates_args=(),
    schema="(Tensor result, Tensor grad, Tensor[] operands) -> Tensor[]",
)
"""Like `watched`, it stands for the device's op in a traced graph, and never runs."""
deferred_gradient.register_fake(_like_operands)


def assertion(condition: Tensor, message: str = "") -> Tensor:
    return _device_op(Assert, [holds := condition.bool()], [holds.reshape(())], message=message)[0]


def _wanted(gradients: Sequence[Tensor], mask: Sequence[bool]) -> tuple[Tensor, ...]:
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, mask, strict=True))


def _beside_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _of_input(forward: Rule) -> Rule:
    """Return the rule of a backward op that takes the gradient, and then the forward op's arguments."""
    return lambda grad, x, *rest, **named: _gradients(lambda x: forward(x, *rest, **named), grad, x)[0]


def _of_shape(forward: Rule) -> Rule:
    """Return the rule of a linear op's backward op, which takes only the shape of the input."""
    return lambda grad, shape, *rest: _of_input(forward)(grad, grad.new_zeros(shape), *rest)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> tuple[Tensor, ...]:
    *window, mask = rest
    by_operand = _gradients(lambda x, weight: aten.convolution(x, weight, None, *window), grad, x, weight)
    return _wanted([*by_operand, grad.sum(_beside_channels(grad))], mask)


def _any_avg_pool(rank: int, *arguments: Any) -> Tensor:
    found = avg_pool(rank, *arguments)
    return _op(f"avg_pool{rank}d")(*arguments) if found is NotImplemented else found


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return _of_input(_op(f"max_pool{rank}d"))(grad, x, *rest[:-1])


def _adaptive_max_pool_backward(rank: int, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    total = torch.zeros_like(x).flatten(-rank).scatter_add(-1, indices.flatten(-rank), grad.flatten(-rank))
    return total.reshape(x.shape)


def _adaptive_avg_pool_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _of_input(_op(f"_adaptive_avg_pool{rank}d"))(grad, x, grad.shape[-rank:])


def _embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    if padding >= 0:
        grad = grad.masked_fill((indices == padding).unsqueeze(-1), 0)
    return _gradients(aten.embedding, grad, grad.new_zeros(rows, grad.shape[-1]), indices)[0]


def _softmax_backward(kind: type[Op], grad: Tensor, y: Tensor, axis: int, dtype: Any) -> Any:
    return _device_op(kind, [grad, y], [grad], axis=axis)[0].to(dtype) if grad.ndim else NotImplemented


def _safe_softmax(x: Tensor, axis: int, dtype: Any = None) -> Any:
    return _device_op(SafeSoftmax, [x], [x], axis=axis)[0] if x.ndim and dtype is None else NotImplemented


def _attention(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0, is_causal: bool = False, **named: Any) -> Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    return aten.scaled_dot_product_attention(
        q, k, v, named.get("attn_mask"), dropout, is_causal, scale=named.get("scale"), enable_gqa=is_grouped
    )


def _flash_attention(q: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
    """Attend, with zeros for the second result. That serves only the backward op, whose rule does without."""
    return _attention(q, *rest, **named), q.new_zeros(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _flash_attention_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> Any:
    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return _attention(q, k, v, *rest[2:], attn_mask=mask, scale=named.get("scale"))

    return tuple(_gradients(forward, grad, q, k, v, named.get("attn_mask"))[:3])


def _multi_head_attention(q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *rest: Any) -> Any:
    """Spell out PyTorch's fast path for inference. A mask marks keys to hide; one of kind 1 has a row a sample."""
    weights, biases, out_weight, out_bias, *given = rest
    mask, needs_weights, averages, mask_kind = given + [None, True, True, None][len(given) :]
    parts = zip((q, k, v), weights.chunk(3), biases.chunk(3), strict=True)
    q, k, v = (aten.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    seen = None if mask is None else ~(mask[:, None, None] if mask_kind == 1 else mask).bool()
    y = aten.linear(_attention(q, k, v, attn_mask=seen).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not needs_weights:
        return y, None
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    shares = (scores if seen is None else scores.masked_fill(~seen, -math.inf)).softmax(-1)
    return y, shares.mean(1) if averages else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norms_first, epsilon), weights = rest[:4], rest[4:7], rest[7:15]
    mask, mask_kind = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return aten.linear((aten.gelu if uses_gelu else aten.relu)(aten.linear(x, *weights[4:6])), *weights[6:])

    for block, norm in ((attend, weights[:2]), (feed_forward, weights[2:4])):
        normalised = partial(aten.layer_norm, normalized_shape=[width], weight=norm[0], bias=norm[1], eps=epsilon)
        x = x + block(normalised(x)) if norms_first else normalised(x + block(x))
    return x


def _moments(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the mean and the inverse deviation, which carries `epsilon` to backward ops, as they are not told it."""
    variance, mean = torch.var_mean(x, axes, correction=0)
    factor = (variance + epsilon).rsqrt()
    factor.epsilon = epsilon
    return mean, factor


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    rows = x.flatten(-len(shape))
    kept = (*rows.shape[:-1], *[1] * len(shape), -1)
    return aten.layer_norm(x, shape, weight, bias, epsilon), *_moments(rows.reshape(kept), [-1], epsilon)


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], _: Tensor, factor: Tensor, *rest: Any) -> Any:
    if not hasattr(factor, "epsilon"):  # the forward op is in another graph
        return NotImplemented
    weight, bias, mask = rest

    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return aten.layer_norm(x, shape, weight, bias, factor.epsilon)

    return _wanted(_gradients(forward, grad, x, weight, bias), mask)


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    samples, _, _, groups, epsilon = rest
    return aten.group_norm(x, groups, weight, bias, epsilon), *_moments(x.reshape(samples, groups, -1), [-1], epsilon)


def _group_norm_backward(grad: Tensor, x: Tensor, _: Tensor, factor: Tensor, weight: Tensor, *rest: Any) -> Any:
    if not hasattr(factor, "epsilon"):
        return NotImplemented
    *_, groups, mask = rest

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return aten.group_norm(x, groups, weight, None, factor.epsilon)

    return _wanted([*_gradients(forward, grad, x, weight), grad.sum(_beside_channels(grad))], mask)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    """Normalise by `mean` and `variance`, or by the batch's own if there are none."""
    ones, zeros = x.new_ones(x.shape[1]), x.new_zeros(x.shape[1])
    given = zip((weight, bias, mean, variance), (ones, zeros, zeros, ones), strict=True)
    operands = [x, *(default if vector is None else vector for vector, default in given)]
    attributes = {"epsilon": epsilon, "training_mode": int(mean is None)}
    return symbolic_multi_out("::BatchNormalization", operands, attributes, dtypes=[x.dtype], shapes=[x.shape])[0]


def _functional_batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> Any:
    is_training, momentum, _ = rest
    if not is_training:
        return NotImplemented
    running = [mean, variance]
    moved = _device_op(RunningStatistics, [*running, x], running, momentum=1.0 - momentum, correction=1)
    return *_batch_norm_without_statistics(x, weight, bias, *rest), *moved


def _batch_norm_in_place(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> Any:
    if (results := _functional_batch_norm(x, weight, bias, mean, variance, *rest)) is NotImplemented:
        return NotImplemented
    mean.copy_(results[3])
    variance.copy_(results[4])
    return results[:3]


def _batch_norm_without_statistics(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    epsilon = rest[-1]
    return _batch_norm(x, weight, bias, None, None, epsilon), *_moments(x, _beside_channels(x), epsilon)


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> Any:
    *_, is_training, epsilon, mask = rest

    def forward(x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return _batch_norm(x, weight, None, mean, variance, epsilon)

    by_x, by_weight, *_ = _gradients(forward, grad, x, weight, *([None, None] if is_training else [mean, variance]))
    return _wanted([by_x, by_weight, grad.sum(_beside_channels(grad))], mask)


def _weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, _: Tensor, axis: int) -> tuple[Tensor, ...]:
    return tuple(_gradients(lambda v, g: weight_norm(v, g, axis)[0], grad, direction, length))


def _distances_backward(grad: Tensor, left: Tensor, right: Tensor, order: float, _: Tensor) -> Tensor:
    return _gradients(partial(distances, order=order), grad, left, right)[0]


def _upsample(op: Any, x: Tensor, size: Sequence[int], *rest: Any) -> Tensor:
    """Upsample in one op where the sizes were not rounded, since the exporter takes the scales from the sizes."""
    scales = [each for each in rest if isinstance(each, float)]
    is_exact = all(old * scale == new for old, scale, new in zip(x.shape[2:], scales, size, strict=False))
    aligns_corners = [each for each in rest if isinstance(each, bool)]
    if is_exact:
        return op.overloadpacket.vec(x, size, *aligns_corners, None)
    return decomposition_table[op](x, size, *rest)


def _upsample_backward(op: Any, grad: Tensor, size: Sequence[int], shape: Sequence[int], *rest: Any) -> Tensor:
    return _of_shape(partial(_upsample, op))(grad, shape, size, *rest)


_UPSAMPLING = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
_BY_INPUT = (
    *("gelu", "silu", "mish", "hardswish", "hardshrink", "softshrink"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
)


def _op(name: str) -> Any:
    return getattr(aten, name).default


RULES: dict[Any, Rule] = {
    **CORRECTIONS,
    aten.alias.default: lambda x: x,
    aten.detach.default: lambda x: x,
    aten.convolution_backward.default: _convolution_backward,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten._cdist_backward.default: _distances_backward,
    aten.diagonal_backward.default: _of_shape(aten.diagonal),
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.slice_backward.default: _of_shape(aten.slice),
    aten.select_backward.default: _of_shape(aten.select),
    torch.ops.npulab.watched.default: lambda x: _device_op(Watched, [x], [x])[0],
    torch.ops.npulab.deferred_gradient.default: lambda y, grad, xs: _device_op(DeferredGradient, [y, grad, *xs], xs),
    aten._safe_softmax.default: _safe_softmax,
    aten._softmax_backward_data.default: partial(_softmax_backward, SoftmaxGrad),
    aten._log_softmax_backward_data.default: partial(_softmax_backward, LogSoftmaxGrad),
    aten._scaled_dot_product_flash_attention_for_cpu.default: _flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _flash_attention_backward,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten._native_batch_norm_legit.default: _batch_norm_in_place,
    aten._native_batch_norm_legit.no_stats: _batch_norm_without_statistics,
    aten._native_batch_norm_legit_functional.default: _functional_batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    **{_op(f"{name}_backward"): _of_input(_op(name)) for name in _BY_INPUT},
    **{_op(f"upsample_{kind}"): partial(_upsample, _op(f"upsample_{kind}")) for kind in _UPSAMPLING},
    **{_op(f"upsample_{kind}_backward"): partial(_upsample_backward, _op(f"upsample_{kind}")) for kind in _UPSAMPLING},
}
for _rank in (2, 3):
    RULES[_op(f"avg_pool{_rank}d_backward")] = _of_input(partial(_any_avg_pool, _rank))
    RULES[_op(f"max_pool{_rank}d_with_indices_backward")] = partial(_max_pool_backward, _rank)
    RULES[_op(f"adaptive_max_pool{_rank}d_backward")] = partial(_adaptive_max_pool_backward, _rank)
    RULES[_op(f"_adaptive_avg_pool{_rank}d_backward")] = partial(_adaptive_avg_pool_backward, _rank)


def draws_random_numbers(op: Any) -> bool:
    """Whether an op is random. Fused attention is tagged so, but a CPU uses it only where there is no dropout."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and RULES.get(op) is not _flash_attention


@contextmanager
def upsampling_kept_whole() -> Iterator[None]:
    """Keep PyTorch's tracing from breaking upsampling into lookups before any rule can see it."""
    ops = [getattr(getattr(aten, f"upsample_{kind}"), form) for kind in _UPSAMPLING for form in ("default", "vec")]
    with ExitStack() as undo:
        for op in ops:
            undo.enter_context(patch.dict(op.py_kernels, clear=True))
            undo.enter_context(patch.dict(op._dispatch_cache, clear=True))
        yield


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor = None, eps: float | None = None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    unit = wide * (mean + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (unit if weight is None else unit * weight).to(x.dtype)


@contextmanager
def rms_norm_spelled_out() -> Iterator[None]:
    """PyTorch's own form adds its epsilon in place, and the device takes over no gradient of such an op."""
    op, key = aten.rms_norm.default, torch._C.DispatchKey.CompositeImplicitAutograd
    with patch.dict(op.py_kernels, {key: _rms_norm}), patch.dict(op._dispatch_cache, clear=True):
        yield
