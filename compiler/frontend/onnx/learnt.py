"""A file's notes on its weights: which are parameters, and where in a PyTorch module they come from."""

import re
from collections.abc import Mapping
from typing import Any

import onnx

LEARNT = "npulab.learnt"
"""Marks an initializer that a translation of ours knows to be a parameter."""
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_TRACED_NODE = "pkg.torch.onnx.fx_node"


def learnt_weights(graph: onnx.GraphProto) -> dict[str, bool]:
    """Return whether each initializer is a parameter, for those of which the file tells it."""
    if _SIGNATURE not in _notes(graph):
        return {tensor.name: True for tensor in graph.initializer if LEARNT in _notes(tensor)}
    learnt = {*module_parameters(graph), *transposed_parameters(graph)}
    return {tensor.name: tensor.name in learnt for tensor in graph.initializer}


def module_tensors(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    """Return the kind and the module's name of each tensor, by its name in the traced graph."""
    listed = re.findall(r"^(\w+): (\w+) target='([^']*)'", _notes(graph).get(_SIGNATURE, ""), re.MULTILINE)
    return {traced: (kind, name) for traced, kind, name in listed}


def module_parameters(graph: onnx.GraphProto) -> list[str]:
    return [name for kind, name in module_tensors(graph).values() if kind == "PARAMETER"]


def transposed_parameters(graph: onnx.GraphProto) -> dict[str, str]:
    """Return the initializers that hold a linear layer's weight transposed, each with that weight's name."""
    parameters = set(module_parameters(graph))
    factors = {node.input[1] for node in graph.node if node.op_type == "MatMul" and "aten.linear." in traced_call(node)}
    folded = ((value.name, _notes(value).get(_FOLDED_FROM, "").strip("[]'")) for value in graph.value_info)
    return {name: source for name, source in folded if name in factors and source in parameters}


def traced_call(node: onnx.NodeProto) -> str:
    """Return the call in PyTorch's graph that the node was made for, as text."""
    return _notes(node).get(_TRACED_NODE, "")


def _notes(annotated: Any) -> Mapping[str, str]:
    return {entry.key: entry.value for entry in annotated.metadata_props}
