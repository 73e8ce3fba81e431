"""What PyTorch's exporters leave in a file about its weights: which are parameters, and which they stored as one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx

from npulab.compiler.frontend.onnx.files import OnnxSource

LEARNT = "npulab.learnt"
"""Marks an initializer that a translation of ours knows to be a parameter."""
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_TRACED_NODE = "pkg.torch.onnx.fx_node"


def learnt_weights(graph: onnx.GraphProto) -> dict[str, bool]:
    """For each initializer of which the file tells it, whether it is a parameter or was worked out from one."""
    parameters = {name for kind, name in _module_tensors(graph).values() if kind == "PARAMETER"}
    learnt = {tensor.name: True for tensor in graph.initializer if LEARNT in _notes(tensor)}
    for value in graph.value_info if _SIGNATURE in _notes(graph) else ():
        notes = _notes(value)
        if _KIND in notes:
            learnt[value.name] = notes[_KIND] == "PARAMETER"
        elif _FOLDED_FROM in notes:
            learnt[value.name] = not parameters.isdisjoint(re.findall(r"'([^']*)'", notes[_FOLDED_FROM]))
    return learnt | dict.fromkeys(parameters, True)


def with_own_parameters(source: OnnxSource) -> OnnxSource:
    """Weights that merely start alike, as the scales of two norms do, are stored once. Each gets its own again."""
    if source.model.producer_name != "pytorch" or not any(_merged(source.model.graph, source)):
        return source
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    graph, added = model.graph, set[str]()
    for node, position, name, stored in list(_merged(graph, source)):
        if node.op_type == "Identity":
            node.output[0] = f"{name}/repeat"
        else:
            node.input[position] = name
        if name not in added:
            added.add(name)
            graph.initializer.append(stored)
            graph.initializer[-1].name = name
    return replace(source, model=model)


def _merged(graph: onnx.GraphProto, source: OnnxSource) -> Iterator[tuple[onnx.NodeProto, int, str, onnx.TensorProto]]:
    """A node, the position of its input, the weight that it should read there, and the one that it does."""
    stored, tensors = {tensor.name: tensor for tensor in graph.initializer}, _module_tensors(graph)
    for node in graph.node:
        reads = [(position, name) for position, name in enumerate(node.input) if name in stored]
        meant = [
            tensors[each][1] for each in re.findall(r"%(\w+)", _notes(node).get(_TRACED_NODE, "")) if each in tensors
        ]
        if node.op_type == "Identity" and reads and not tensors:  # the older exporter keeps the name so
            meant = list(node.output)
        for (position, name), own in zip(reads, meant, strict=True) if len(reads) == len(meant) else ():
            if own not in stored and name not in source.held and _is_uniform(stored[name], source):
                yield node, position, own, stored[name]


def _is_uniform(tensor: onnx.TensorProto, source: OnnxSource) -> bool:
    """A vector of one value. Equal weights of any other kind are taken to be tied."""
    return len(tensor.dims) == 1 and len(set(source.weight(tensor).load().tolist())) == 1


def _module_tensors(graph: onnx.GraphProto) -> dict[str, tuple[str, str]]:
    """By its name in the traced graph, each tensor's kind and its name in the module."""
    listed = re.findall(r"^(\w+): (\w+) target='([^']*)'", _notes(graph).get(_SIGNATURE, ""), re.MULTILINE)
    return {traced: (kind, name) for traced, kind, name in listed}


def _notes(annotated: Any) -> Mapping[str, str]:
    return {entry.key: entry.value for entry in annotated.metadata_props}
