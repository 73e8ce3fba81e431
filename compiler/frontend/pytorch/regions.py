"""Leaves the gradients of attention, norms and the like to the device, whose kernels for them are whole.

PyTorch spells these out, and its backward pass then reads their insides, so that no fusion could hide those. A region
is a group of plain ops with one result. PyTorch still goes back over all the rest, with its hooks and custom functions.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from npulab.compiler.frontend.pytorch.corrections import Tensor
from npulab.compiler.frontend.pytorch.kernels import deferred_gradient, watched
from npulab.compiler.frontend.pytorch.watching import ForwardCall

_PATTERNS = (
    {"_scaled_dot_product_flash_attention_for_cpu"},
    *({softmax, "bmm"} for softmax in ("_softmax", "_safe_softmax")),
    *({"mean", root} for root in ("rsqrt", "sqrt")),
    *({activation, "mul"} for activation in ("silu", "gelu", "sigmoid", "tanh", "erf")),
    {"cat", "neg"},
    *({"_log_softmax", loss} for loss in ("nll_loss_forward", "nll_loss2d_forward")),
)
"""A region is left to the device only if it has all the ops of one of these."""
_PLAIN = {
    *("_to_copy", "_unsafe_view", "alias", "clone", "expand", "permute", "slice", "squeeze", "transpose"),
    *("unsqueeze", "view", "add", "div", "masked_fill", "native_dropout", "pow", "reciprocal", "sub", "where"),
}.union(*_PATTERNS)
"""The ops whose gradient on the device is PyTorch's."""


@dataclass(frozen=True, eq=False)
class _Step:
    """A plain op that autograd will go back over."""

    name: str
    result: Tensor
    node: Any
    """Its node in the traced graph."""
    operands: Mapping[int, Tensor]
    """Those that need a gradient, by their place among the edges of its autograd node."""


def defer_gradients(calls: Sequence[ForwardCall], output: Tensor) -> None:
    """Set up the backward pass from `output`, once the forward pass has been traced as `calls`."""
    for region in _regions(_steps(calls), _consumers(output.grad_fn)):
        if any(pattern <= {step.name for step in region} for pattern in _PATTERNS):
            _defer(region[::-1])


def _steps(calls: Sequence[ForwardCall]) -> Iterator[_Step]:
    """Yield the plain ops, latest first. The device would see neither a later write nor what stops a gradient."""
    varying, written = _varying_memory(calls), set[int]()
    for call in reversed(calls):
        is_stopped = any(not each.requires_grad and _memory(each) in varying for each in call.operands)
        if call.op._schema.is_mutable:
            written.update(map(_memory, call.results or call.operands))
        elif not is_stopped and written.isdisjoint(map(_memory, (*call.operands, *call.results))):
            yield from filter(None, [_step(call)])


def _step(call: ForwardCall) -> _Step | None:
    if call.name not in _PLAIN or "_mode" in call.op._overloadname or call.is_checkpointed:
        return None
    result = call.results[0]
    if result.grad_fn is None or isinstance(result.grad_fn, BackwardCFunction) or _has_hooks(result.grad_fn):
        return None
    edges = [place for place, (earlier, _) in enumerate(result.grad_fn.next_functions) if earlier is not None]
    operands = [each for each in call.operands if each.requires_grad]
    node = _node_of(result) if len(call.results) == 1 else _node_of(result).args[0]
    if len(edges) != len(operands) or not all(each.is_floating_point() for each in (result, *operands)):
        return None
    if not {_node_of(each) for each in operands}.issubset(node.all_input_nodes):
        return None
    return _Step(call.name, result, node, dict(zip(edges, operands, strict=True)))


def _varying_memory(calls: Sequence[ForwardCall]) -> set[int]:
    """The memory of the floats that follow from a parameter, whether or not they need a gradient."""
    varying = set[int]()
    for call in calls:
        takes_only_shape = call.name.startswith("new_") or call.name.endswith("_like")
        if not takes_only_shape and any(each.requires_grad or _memory(each) in varying for each in call.operands):
            varying.update(_memory(each) for each in call.results if each.is_floating_point())
    return varying


def _has_hooks(autograd_node: Any) -> bool:
    """A node's hooks share one table, which the handle of another shows."""
    for register in (autograd_node.register_prehook, autograd_node.register_hook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _consumers(last: Any) -> Mapping[Any, list[Any]]:
    """For each autograd node, those that hand it a gradient. None stands for the loss."""
    consumers: defaultdict[Any, list[Any]] = defaultdict(list, {last: [None]})
    pending = [last]
    while pending:
        for earlier, _ in (later := pending.pop()).next_functions:
            if earlier is not None:
                pending += [] if earlier in consumers else [earlier]
                consumers[earlier].append(later)
    return dict(consumers)


def _regions(steps: Iterator[_Step], consumers: Mapping[Any, list[Any]]) -> Collection[list[_Step]]:
    """A step joins the region that has all its consumers, unless a hook wants its gradient. Else it ends a new one."""
    regions: dict[Any, list[_Step]] = {}
    last_of: dict[Any, Any] = {}
    for step in steps:
        if (own := step.result.grad_fn) in consumers:
            last, *others = {last_of.get(consumer) for consumer in consumers[own]}
            is_wanted = step.result._backward_hooks or step.result.retains_grad
            last_of[own] = own if last is None or others or is_wanted else last
            regions.setdefault(last_of[own], []).append(step)
    return regions.values()


def _defer(region: Sequence[_Step]) -> None:
    """Put the device's gradients in place of those that leave the region. What PyTorch does inside is then dead."""
    inside, result = {id(step.result) for step in region}, region[-1].result
    markers: dict[int, Tensor] = {}
    gradients: dict[int, Tensor] = {}

    def enter(grads: Sequence[Tensor]) -> None:
        if grads[0] is not None:
            gradients.update(zip(markers, deferred_gradient(result, grads[0], [*markers.values()]), strict=True))

    def leave(outer: Mapping[int, Tensor], grads: Sequence[Tensor], _: Any) -> tuple[Tensor, ...]:
        """An operand's whole gradient leaves by its first edge."""
        return tuple(gradients.pop(id(outer[at]), None) if at in outer else grad for at, grad in enumerate(grads))

    for step in region:
        outer = {place: each for place, each in step.operands.items() if id(each) not in inside}
        for operand in outer.values():
            if id(operand) not in markers:
                with torch.no_grad():
                    markers[id(operand)] = watched(operand)
                step.node.prepend(_node_of(markers[id(operand)]))
            step.node.replace_input_with(_node_of(operand), _node_of(markers[id(operand)]))
        step.result.grad_fn.register_hook(partial(leave, outer))
    result.grad_fn.register_prehook(enter)


def _node_of(tensor: Tensor) -> Any:
    return get_proxy_slot(tensor, get_proxy_mode().tracer).proxy.node


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
