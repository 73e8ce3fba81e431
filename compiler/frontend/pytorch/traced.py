"""A graph that `torch.compile` has traced. It takes its module's weights as arguments, and we want them as weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import traceback

from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.pytorch.exporting import export, source_of
from npulab.compiler.frontend.pytorch.naming import module_path

_PATH = "npulab_path"


def weight_positions(traced: Any) -> set[int]:
    return {at for at, name in enumerate(_argument_names(traced)) if "_parameters_" in name or "_buffers_" in name}


def read_traced(traced: Any, arguments: Sequence[Any], passed: Sequence[int]) -> tuple[OnnxSource, list[Any]]:
    """A model whose inputs are the arguments at `passed`, and the graph's results, each tensor as an output's name."""
    for node in traced.graph.nodes:
        node.meta["custom"] = {_PATH: module_path(node)}  # this alone survives a second tracing
    results: list[Any] = []
    closed = _Closed(traced, arguments, passed, results.extend).eval()
    names = [f"input{number}" for number in range(len(passed))]
    program = export(closed, tuple(arguments[at].detach() for at in passed), input_names=names)
    outputs = (value.name for value in program.model.graph.outputs)
    returned = [next(outputs) if isinstance(each, torch.Tensor) else each for each in results]
    return source_of(program, "graph", lambda node: node.meta.get("custom", {}).get(_PATH, "")), returned


def _argument_names(traced: Any) -> list[str]:
    return [node.name for node in traced.graph.nodes if node.op == "placeholder"]


class _Closed(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self, traced: Any, arguments: Sequence[Any], passed: Sequence[int], note: Callable[[Sequence[Any]], None]
    ) -> None:
        super().__init__()
        self.traced, self.passed, self.note, self.names = traced, passed, note, _argument_names(traced)
        for at, (name, argument) in enumerate(zip(self.names, arguments, strict=True)):
            if not isinstance(argument, torch.Tensor):
                setattr(self, name, argument)
            elif at not in passed:
                self.register_buffer(name, argument.detach())

    def forward(self, *tensors: Any) -> list[Any]:
        given = dict(zip(self.passed, tensors, strict=True))
        arguments = [given[at] if at in given else getattr(self, name) for at, name in enumerate(self.names)]
        with traceback.preserve_node_meta():
            self.note(results := torch.fx.Interpreter(self.traced).run(*arguments))
        return [each for each in results if isinstance(each, torch.Tensor)]
