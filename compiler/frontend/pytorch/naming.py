"""Names an exported model's nodes after their modules, and its outputs after what `forward` returns."""

import ast
import re
from collections.abc import Callable
from typing import Any

from onnxscript import ir
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils._pytree import keystr, tree_flatten_with_path

from npulab.compiler.graph.names import unique_names


def module_path(traced: Any) -> str:
    """That of the innermost module, as in `encoder.layer.0.output`. PyTorch's tracers spell it in several ways."""
    path, *_ = next(reversed(traced.meta.get("nn_module_stack", {}).values()), [""])
    inner = re.sub(r"^[LG]\['\w+'\]", "", path)
    return ".".join(word for word in re.findall(r"\w+", inner) if word != "_modules")


def name_nodes(program: Any, path_of: Callable[[Any], str]) -> None:
    paths = {traced.name: path_of(traced) for traced in program.exported_program.graph.nodes}

    def path(node: Any) -> str:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
        return paths.get(scopes[-1], "")

    nodes = list(ir.traversal.RecursiveGraphIterator(program.model.graph))
    for node, name in zip(
        nodes, unique_names(f"{path(node)}/{node.op_type}".lstrip("/") for node in nodes), strict=True
    ):
        node.name = name
        node.metadata_props.clear()


def name_outputs(program: Any) -> None:
    """By their keys or fields, or else `output`, `output.0` and so on."""
    exported, graph = program.exported_program, program.model.graph
    specs = [spec for spec in exported.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    leaves, _ = tree_flatten_with_path(exported.call_spec.out_spec.unflatten(range(len(specs))))
    kept = (
        path for path, at in leaves if not (isinstance(specs[at].arg, ConstantArgument) and specs[at].arg.value is None)
    )
    words = [re.findall(r"\w+", keystr(path)) for path in kept]
    wanted = [".".join(each if each and not each[0].isdigit() else ["output", *each]) for each in words]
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
