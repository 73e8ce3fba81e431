"""Names an exported model's nodes after their modules, and its outputs after what `forward` returns."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils._pytree import keystr, tree_flatten_with_path

from npulab.compiler.graph.names import unique_names

SCOPE = "npulab_scope"
"""A key of a traced node's custom metadata, which alone survives a second tracing."""
_MOVING = ("Constant", "Identity", "Reshape", "Cast", "Shape", "Expand")


class TracedScope(NamedTuple):
    """The module and the forward op that an op of a traced graph comes from."""

    path: str
    number: int = -1
    """The op's number in the forward pass. A backward op has the number of the one that it goes back over."""
    is_backward: bool = False
    checkpoint: int | None = None


def scope_of(traced: Any) -> TracedScope:
    return TracedScope(*traced.meta.get("custom", {}).get(SCOPE, [""]))


def module_path(traced: Any) -> str:
    """The path of an op's innermost module, as in `encoder.layer.0.output`. Tracers spell it in several ways."""
    path, *_ = next(reversed(traced.meta.get("nn_module_stack", {}).values()), [""])
    inner = re.sub(r"^[LG]\['\w+'\]", "", path)
    return ".".join(word for word in re.findall(r"\w+", inner) if word != "_modules")


def name_nodes(program: Any, path_of: Callable[[Any], str]) -> None:
    nodes = dict(_with_traced_nodes(program))
    wanted = (f"{path_of(traced) if traced else ''}/{node.op_type}".lstrip("/") for node, traced in nodes.items())
    for node, name in zip(nodes, unique_names(wanted), strict=True):
        node.name = name


def forward_nodes(program: Any) -> dict[str, str]:
    """For each node of the backward pass, the node that does the work of the op that it goes back over."""
    scopes = {node: scope_of(traced) for node, traced in _with_traced_nodes(program) if traced}
    working: dict[int, str] = {}
    for node in sorted(scopes, key=lambda node: node.op_type in _MOVING):
        if not scopes[node].is_backward:
            working.setdefault(scopes[node].number, node.name)
    return {
        node.name: working[scope.number]
        for node, scope in scopes.items()
        if scope.is_backward and scope.number >= 0 and scope.number in working
    }


def checkpointed_nodes(program: Any) -> dict[str, int]:
    """For each node of the forward pass that a checkpoint wraps, the number of that."""
    scopes = ((node, scope_of(traced)) for node, traced in _with_traced_nodes(program) if traced)
    return {
        node.name: scope.checkpoint for node, scope in scopes if scope.checkpoint is not None and not scope.is_backward
    }


def named_results(results: Any) -> dict[str, Any]:
    """The tensors among what `forward` returns, by the names that an export gives them."""
    leaves, _ = tree_flatten_with_path(results)
    return {_output_name(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _output_name(path: Sequence[Any]) -> str:
    words = re.findall(r"\w+", keystr(path))
    return ".".join(words if words and not words[0].isdigit() else ["output", *words])


def _with_traced_nodes(program: Any) -> Iterator[tuple[Any, Any]]:
    traced = {each.name: each for each in program.exported_program.graph.nodes}
    for node in ir.traversal.RecursiveGraphIterator(program.model.graph):
        yield node, traced.get(ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))[-1])


def name_outputs(program: Any) -> None:
    """Name the program's outputs by their keys or fields, or else `output`, `output.0` and so on."""
    exported, graph = program.exported_program, program.model.graph
    specs = [spec for spec in exported.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    leaves, _ = tree_flatten_with_path(exported.call_spec.out_spec.unflatten(range(len(specs))))
    kept = (
        path for path, at in leaves if not (isinstance(specs[at].arg, ConstantArgument) and specs[at].arg.value is None)
    )
    wanted = list(map(_output_name, kept))
    taken = [value.name for value in (*graph.inputs, *graph.initializers.values())]
    inner = [value for node in graph for value in node.outputs]
    names = unique_names([*taken, *wanted, *(value.name for value in inner)])[len(taken) :]
    copies = [ir.node("Identity", [value]) for value in graph.outputs]  # an output may be an input, or be given twice
    graph.extend(copies)
    for at, (copy, value) in enumerate(zip(copies, list(graph.outputs), strict=True)):
        graph.outputs[at] = copy.outputs[0]
        copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
    for value, name in zip((*graph.outputs, *inner), names, strict=True):
        value.name = name
