"""Replaces a call by the nodes of its function: one of the model's own, or that by which ONNX defines an op.

`onnx.inliner` will not do: it drops the default values of attributes, and skips functions of another opset.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import onnx

from npulab.compiler.frontend.onnx.calls import OnnxCall, type_proto
from npulab.compiler.frontend.onnx.wiring import bodies, node_name, own_names, with_nested
from npulab.simulator.errors import InputError

_Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]


def inline_functions(source: onnx.ModelProto) -> onnx.ModelProto:
    """Inline a model's functions. Their nodes and tensors are named after the call, as in `block1/scores`."""
    if not source.functions:
        return source
    model = onnx.ModelProto()
    model.CopyFrom(source)
    for function in model.functions:
        _merge_opsets(model, function)
    _inline(model.graph, {(each.domain, each.name, each.overload): each for each in model.functions}, ())
    return model


def definition(call: OnnxCall) -> onnx.ModelProto | None:
    """Return the nodes by which ONNX defines the call's op, if it does. They read `call.named_inputs`."""
    schema: Any = call.schema
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    node = call.as_node()
    node.name, node.output[:] = call.origin.name, [f"{call.origin.name}/{name}" for name in node.output]
    defaults = {name: declared.default_value for name, declared in schema.attributes.items()}
    if schema.has_context_dependent_function:
        types = [type_proto(value) if value else onnx.TypeProto() for value in call.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [type.SerializeToString() for type in types],
            )
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError):
            return None  # the fallback's shape inference says what is wrong
    else:
        data = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        return None
    function.attribute_proto.extend(default for default in defaults.values() if default.type)
    body = _body_for(node, function)
    body.output.extend(map(onnx.helper.make_empty_tensor_value_info, node.output))
    # The definition of an op of another domain may fail to name the opset of its standard ops. A later entry wins.
    newest = onnx.helper.make_opsetid("", onnx.defs.onnx_opset_version())
    return onnx.ModelProto(graph=body, opset_import=[newest, *function.opset_import])


def _merge_opsets(model: onnx.ModelProto, function: onnx.FunctionProto) -> None:
    """Import a function's opsets into its model. ONNX lets them differ only if that changes none of its ops."""
    outer = {opset.domain: opset.version for opset in model.opset_import}
    model.opset_import.extend(opset for opset in function.opset_import if opset.domain not in outer)
    inner = {opset.domain: opset.version for opset in function.opset_import}
    for node in with_nested(function.node):
        opsets = [imports[node.domain] for imports in (inner, outer) if node.domain in imports]
        if len({_op_version(node, opset) for opset in opsets}) > 1:
            raise InputError(
                f"function {function.name!r} uses {node.op_type} of opset {opsets[0]}, which differs from that of "
                f"the model's opset {opsets[1]}; export the model at one opset"
            )


def _op_version(node: onnx.NodeProto, opset: int) -> int | None:
    key = node.op_type, opset, node.domain
    return onnx.defs.get_schema(*key).since_version if onnx.defs.has(*key) else None


def _inline(graph: onnx.GraphProto, functions: _Functions, callers: tuple[tuple[str, str, str], ...]) -> None:
    expanded = onnx.GraphProto()
    for node in graph.node:
        if (key := (node.domain, node.op_type, node.overload)) in callers:
            raise InputError(f"function {node.op_type!r} calls itself")
        if key in functions:
            body = _body_for(node, functions[key])
            _inline(body, functions, (*callers, key))
            expanded.node.extend(body.node)
        else:
            for body in bodies(node):
                _inline(body, functions, callers)
            expanded.node.append(node)
    del graph.node[:]
    graph.node.extend(expanded.node)


def _body_for(call: onnx.NodeProto, function: onnx.FunctionProto) -> onnx.GraphProto:
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise InputError(f"node {node_name(call)!r} has more inputs or outputs than the function {function.name!r}")
    actual = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    actual |= {formal: name for formal, name in zip(function.output, call.output, strict=False) if name}
    unique = next(filter(None, call.output), node_name(call))  # the names of nodes may repeat
    arguments = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    body = onnx.GraphProto(node=function.node)
    nodes = list(with_nested(body.node))
    for node in nodes:
        node.name = f"{node_name(call)}/{node_name(node)}"
    _rename(body, actual, unique)
    for node in nodes:  # last, since a subgraph that the call passes has the caller's names
        _bind_attributes(node, arguments)
    return body


def _rename(graph: onnx.GraphProto, actual: Mapping[str, str], prefix: str) -> None:
    """Prefix a function's tensors. Its inputs and outputs get their `actual` names, unless a subgraph hides them."""

    def renamed(name: str) -> str:
        return actual.get(name, f"{prefix}/{name}") if name else ""

    weights = *graph.initializer, *(each.values for each in graph.sparse_initializer)
    named: Iterable[onnx.ValueInfoProto | onnx.TensorProto] = (*graph.input, *graph.output, *weights)
    for value in named:
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = map(renamed, list(node.input)), map(renamed, list(node.output))
        for inner in bodies(node):
            hidden = own_names(inner)
            _rename(inner, {formal: name for formal, name in actual.items() if formal not in hidden}, prefix)


def _bind_attributes(node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    """Fill in the attributes that refer to the call's. One that the call does not give is left out."""
    for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
        name = attribute.name
        if argument := arguments.get(attribute.ref_attr_name):
            attribute.CopyFrom(argument)
            attribute.name = name
        else:
            node.attribute.remove(attribute)
