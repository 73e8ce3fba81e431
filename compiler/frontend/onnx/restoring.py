"""Undoes what PyTorch's exporters do to a module that matters only in training, as far as the file's notes allow."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx
from onnx.helper import make_node

from npulab.compiler.frontend.onnx.files import OnnxSource, declaration
from npulab.compiler.frontend.onnx.learnt import module_parameters, module_tensors, traced_call, transposed_parameters
from npulab.compiler.graph import Weight
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.graph.weights import Stored

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)


def restored(source: OnnxSource) -> OnnxSource:
    """Return an exported model with its weights parted and tied, and its gradients stopped, as in the module."""
    if source.model.producer_name != "pytorch":
        return source
    # The copy only declares the weights that lie in the file, which may be gigabytes.
    dense = source.model.graph.initializer
    inside = (each for each in dense if each.data_type in _FLOATS and each.HasField("raw_data"))
    held = {**source.held, **{each.name: source.weight(each) for each in inside}}
    tensors = [declaration(each.name, held[each.name]) if each.name in held else each for each in dense]
    model = _copy_with(source.model, graph=_copy_with(source.model.graph, initializer=tensors))
    model.opset_import.add(domain=DEVICE_DOMAIN, version=1)
    graph = model.graph
    for name, merged in _part_merged_weights(graph, source).items():
        if merged in held:
            held[name] = Weight(held[merged].type, Stored(held[merged].load))
    nodes = [*_tied_transposes(graph), *(each for node in graph.node for each in _with_gradient_stops(node))]
    return replace(source, model=_copy_with(model, graph=_copy_with(graph, node=nodes)), held=held)


def _copy_with(message: Any, **changes: Any) -> Any:
    return type(message)(**{field.name: value for field, value in message.ListFields()} | changes)


def lost_parameters(graph: onnx.GraphProto) -> list[str]:
    """Return the parameters that the exporter's optimiser has folded into others, merged, or dropped as trivial.

    In a file that shows no sign of it, a name that no node mentions is only a tied weight's other one.
    """
    stored, tensors = {tensor.name for tensor in graph.initializer}, module_tensors(graph)
    names = {name for _, name in tensors.values()}
    is_optimised = stored - names or any(name.endswith("running_mean") for name in names - stored)
    needed = names if is_optimised else {name for node in graph.node for name in _mentioned(node, tensors)}
    lost = needed - stored - set(transposed_parameters(graph).values())
    return [name for name in module_parameters(graph) if name in lost]


def _mentioned(node: onnx.NodeProto, tensors: Mapping[str, tuple[str, str]]) -> list[str]:
    """Return the module's tensors that the node's call takes, in the order of the node's inputs."""
    names = [tensors[each][1] for each in re.findall(r"%(\w+)", traced_call(node)) if each in tensors]
    return [*names[1:], *names[:1]] if "aten.addmm." in traced_call(node) else names


def _part_merged_weights(graph: onnx.GraphProto, source: OnnxSource) -> dict[str, str]:
    """Give weights that the exporter stored once, because they start alike, an initializer each.

    Return the name of each new one, with that of the one that it copies.
    """
    originals = {tensor.name: tensor for tensor in source.model.graph.initializer}
    stored, tensors = {tensor.name: tensor for tensor in graph.initializer}, module_tensors(graph)
    own, parted = {name for _, name in tensors.values()} or stored, dict[str, str]()
    for node in graph.node:
        reads = [position for position, name in enumerate(node.input) if name in stored]
        meant = _mentioned(node, tensors)
        if node.op_type == "Identity" and reads and not tensors and _is_uniform(originals[node.input[0]], source):
            meant, node.output[0] = [node.output[0]], f"{node.output[0]}/repeat"
        for position, name in zip(reads, meant, strict=True) if len(reads) == len(meant) else ():
            if name not in stored and node.input[position] in own:
                parted.setdefault(name, node.input[position])
                node.input[position] = name
    graph.initializer.extend(_copy_with(stored[merged], name=name) for name, merged in parted.items())
    return parted


def _is_uniform(tensor: onnx.TensorProto, source: OnnxSource) -> bool:
    """Whether a weight is a vector of one value, and so surely no tie. The older exporter repeats both alike."""
    return len(tensor.dims) == 1 and len(set(source.weight(tensor).load().tolist())) == 1


def _tied_transposes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Drop the weights that are another's transpose, as a tied head is, and return nodes that compute them."""
    stored = {tensor.name for tensor in graph.initializer}
    tied = {name: parameter for name, parameter in transposed_parameters(graph).items() if parameter in stored}
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in tied:
            del graph.initializer[position]
    return [make_node("Transpose", [parameter], [name], name) for name, parameter in tied.items()]


def _with_gradient_stops(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield the node, with stops that keep an evaluating batch norm's statistics and an embedding's padding row."""
    call, name = traced_call(node), next(iter(node.output), "")
    if node.op_type == "BatchNormalization" and "no_training" in call:
        for position in (3, 4):
            yield make_node("StopGradient", [node.input[position]], [f"{name}/fixed{position}"], domain=DEVICE_DOMAIN)
            node.input[position] = f"{name}/fixed{position}"
    padding = node.op_type == "Gather" and re.search(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)", call)
    if padding:
        node.output[0] = rows = f"{name}/rows"
    yield node
    if padding:
        yield make_node("Constant", [], [f"{name}/padding"], value_int=int(padding[1]))
        yield make_node("CastLike", [f"{name}/padding", node.input[1]], [f"{name}/id"])
        yield make_node("Constant", [], [f"{name}/last"], value_ints=[-1])
        yield make_node("Unsqueeze", [node.input[1], f"{name}/last"], [f"{name}/ids"])
        yield make_node("Equal", [f"{name}/ids", f"{name}/id"], [f"{name}/is padding"])
        yield make_node("StopGradient", [rows], [f"{name}/fixed"], domain=DEVICE_DOMAIN)
        yield make_node("Where", [f"{name}/is padding", f"{name}/fixed", rows], [name])
