"""The graphs that `torch.compile` traces. PyTorch's AOTAutograd sees to gradients, aliases and mutated inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import _disable_current_modes

from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.onnx.scopes import PHASE
from npulab.compiler.frontend.onnx.wiring import with_nested
from npulab.compiler.frontend.pytorch.aten import export_aten
from npulab.compiler.frontend.pytorch.exporting import source_of, weight_of
from npulab.compiler.frontend.pytorch.kernels import draws_random_numbers, upsampling_kept_whole
from npulab.compiler.frontend.pytorch.naming import SCOPE, TracedScope, module_path, scope_of
from npulab.compiler.frontend.pytorch.tensors import to_tensor
from npulab.simulator.program.scope import Phase
from npulab.simulator.program.tensors import Array

Specialise: TypeAlias = Callable[[Sequence[Any]], "Specialised"]


@dataclass(frozen=True)
class Specialised:
    """A graph for arguments of fixed shapes, with the values that its weights had."""

    source: OnnxSource
    inputs: Mapping[str, int]
    weights: Mapping[str, int]
    """The position among the arguments of each weight, as `inputs` has that of each input."""
    returned: Sequence[Any]
    is_random: bool

    def with_weights_of(self, arguments: Sequence[Any]) -> "Specialised":
        """Return it with the weights' present values. Their bytes are compared, as only those show a `.data` write."""
        held = self.source.held
        present = ((name, weight_of(arguments[at])) for name, at in self.weights.items() if name in held)
        changed = {name: each for name, each in present if not np.array_equal(each.content(), held[name].content())}
        return replace(self, source=replace(self.source, held={**held, **changed})) if changed else self

    def results(self, outputs: Mapping[str, Array]) -> list[Any]:
        arrays = (outputs[each.name] for each in self.source.model.graph.output)
        return [_like(each, next(arrays)) if isinstance(each, torch.Tensor) else each for each in self.returned]


def split_by_autograd(traced: Any, examples: Sequence[Any], runner: Callable[[Specialise], Callable[..., Any]]) -> Any:
    """Split a graph into forward and backward. `runner` makes what runs each, from what exports it for arguments."""
    for node in traced.graph.nodes:
        node.meta["custom"] = {**node.meta.get("custom", {}), SCOPE: TracedScope(module_path(node))}

    def forward(graph: Any, _: Any) -> Any:
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return make_boxed_func(runner(partial(_specialised, graph, Phase.FORWARD, weights)))

    def backward(graph: Any, _: Any) -> Any:
        return make_boxed_func(runner(partial(_specialised, graph, Phase.BACKWARD, ())))

    with upsampling_kept_whole():
        return aot_autograd(fw_compiler=forward, bw_compiler=backward)(traced, examples)


def _specialised(graph: Any, phase: Phase, static: Sequence[int], arguments: Sequence[Any]) -> Specialised:
    name = "backward graph" if phase is Phase.BACKWARD else "graph"
    tensors = [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
    weights = {at: f"weight{at}" for at in tensors if at in static}
    # The graph already holds all that its caller's modes have done, such as autocast's casts.
    with _disable_current_modes(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        exported = export_aten(graph, arguments, weights, name)
    source = source_of(exported.program, name, lambda node: scope_of(node).path)
    if phase is Phase.BACKWARD:
        for node in with_nested(source.model.graph.node):
            node.metadata_props.add(key=PHASE, value=phase)
    fed = [at for at in tensors if at not in weights]
    return Specialised(
        source,
        inputs={each.name: at for each, at in zip(source.model.graph.input, fed, strict=True)},
        weights={each: at for at, each in weights.items()},
        returned=exported.results,
        is_random=any(draws_random_numbers(node.target) for node in graph.graph.nodes),
    )


def _like(traced: Any, values: Array) -> Any:
    """Return `values` as a tensor with the strides of eager PyTorch, on which the views that follow may count."""
    tensor = to_tensor(values)
    if traced.is_contiguous():
        return tensor
    result = torch.empty_strided(tensor.shape, traced.stride(), dtype=tensor.dtype)
    once = tuple(slice(None if stride else 1) for stride in traced.stride())
    result[once] = tensor[once]
    return result
