"""Exports a graph of ATen's ops, such as PyTorch traces for a backward pass or for `torch.compile`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_map

from npulab.compiler.frontend.pytorch.exporting import export
from npulab.compiler.frontend.pytorch.kernels import RULES, assertion


@dataclass(frozen=True)
class Exported:
    program: Any
    """The exporter's program. It takes the tensors that are no weights, and first gives those among `results`."""
    results: Sequence[Any]
    """The graph's results, with tensors that have a shape and strides but no values."""


def export_aten(traced: Any, arguments: Sequence[Any], weights: Mapping[int, str], name: str) -> Exported:
    """Export a graph. `weights` names the arguments that become initializers, and what is no tensor is fixed."""
    fed = [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor) and at not in weights]
    results: list[Any] = []

    def forward(self: Any, *tensors: Any) -> list[Any]:
        given = dict(zip(fed, tensors, strict=True)) | {at: self.get_buffer(each) for at, each in weights.items()}
        with traceback.preserve_node_meta():
            interpreter = _Substituting(traced)
            results[:] = interpreter.run(*(given.get(at, each) for at, each in enumerate(arguments)))
        return [*(each for each in results if isinstance(each, torch.Tensor)), *interpreter.assertions]

    # Each tensor is detached, since the exporter would take two arguments that are the same object for one.
    closed = type(name, (torch.nn.Module,), {"forward": forward})()
    for at, each in weights.items():
        closed.register_buffer(each, arguments[at].detach())
    names = [f"input{number}" for number in range(len(fed))]
    return Exported(export(closed.eval(), tuple(arguments[at].detach() for at in fed), input_names=names), results)


class _Substituting(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, traced: Any) -> None:
        super().__init__(traced)
        self.assertions: list[Any] = []
        """The assertions' results. They are returned too, or the exporter would drop them."""

    def call_function(self, target: Any, arguments: Any, named: Any) -> Any:
        if target in (torch.ops.aten._assert_async.default, torch.ops.aten._assert_async.msg):
            self.assertions.append(assertion(*arguments))
            return None
        found = RULES[target](*arguments, **named) if target in RULES else NotImplemented
        if found is NotImplemented:
            return super().call_function(target, arguments, named)
        with disable_proxy_modes_tracing():
            expected = target(*arguments, **named)
        return tree_map(_laid_out_like, tuple(found) if isinstance(expected, tuple) else found, expected)


def _laid_out_like(found: Any, expected: Any) -> Any:
    """Return a rule's result with the strides that the op itself gives, on which the views that follow count."""
    if found is None or expected is None or (found.dtype, found.stride()) == (expected.dtype, expected.stride()):
        return found
    return found.new_empty_strided(expected.shape, expected.stride(), dtype=expected.dtype).copy_(found)
