"""Watches the ops of a traced training step, to tell where each comes from and to repeat repeated random draws."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.fx import traceback
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from npulab.compiler.frontend.pytorch.checkpoints import Checkpoints
from npulab.compiler.frontend.pytorch.kernels import draws_random_numbers
from npulab.compiler.frontend.pytorch.naming import SCOPE, TracedScope


class ForwardCall(NamedTuple):
    """An op of the forward pass, with the tensors that it took and gave."""

    op: Any
    operands: Sequence[Any]
    results: Sequence[Any]
    is_checkpointed: bool
    """Whether a hook decides how autograd keeps what it saves."""

    @property
    def name(self) -> str:
        """Its name without the overload, and with the namespace unless that is ATen's."""
        return str(self.op.overloadpacket).removeprefix("aten.")


def _tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Watcher(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, module: Any, checkpoints: Checkpoints) -> None:
        """Hook every part of `module`. The hooks are left there."""
        super().__init__()
        self._paths, self._numbers, self._checkpoints = [""], count(), checkpoints
        self._by_autograd_node: dict[int, TracedScope] = {}
        self._draws: dict[tuple[int, str], Any] = {}
        self.forward_calls: list[ForwardCall] = []
        for path, part in module.named_modules():
            part.register_forward_pre_hook(lambda *_, path=path: self._paths.append(path), prepend=True)
            part.register_forward_hook(self._leave, always_call=True)

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Sequence[Any] = (), named: Any = None) -> Any:
        scope, named = self._scope(op), named or {}
        with traceback.annotate({SCOPE: scope}):
            results = self._draw(op, arguments, named) if draws_random_numbers(op) else op(*arguments, **named)
        if not scope.is_backward and isinstance(op, torch._ops.OpOverload):
            is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
            self.forward_calls.append(
                ForwardCall(op, _tensors_in((arguments, named)), _tensors_in(results), is_checkpointed)
            )
        return results

    def _leave(self, *_: Any) -> None:
        self._paths.pop()

    def _scope(self, op: Any) -> TracedScope:
        if (running := torch._C._current_autograd_node()) is not None:
            return self._by_autograd_node.get(running._sequence_nr(), TracedScope("", -1))._replace(is_backward=True)
        scope = TracedScope(self._paths[-1], next(self._numbers), checkpoint=self._checkpoints.current)
        # Autograd makes a node, looks at and saves the operands, and only then runs the node's op.
        if op.namespace == "aten" and op is not torch.ops.aten.detach.default:
            self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, scope)
        return scope

    def _draw(self, op: Any, arguments: Sequence[Any], named: Any) -> Any:
        """Draw, or repeat a draw if a checkpoint has rewound the generator. A real draw shows where that stands."""
        with _disable_current_modes():
            key = int(torch.randint(2**62, ())), f"{op} {arguments}"
        if key not in self._draws:
            drawn = op(*arguments, **named)
            self._draws[key] = tree_map_only(torch.Tensor, torch.clone, drawn)
            return drawn
        again = tree_map_only(torch.Tensor, torch.clone, self._draws[key])
        return arguments[0].copy_(again) if op._schema.is_mutable else again
