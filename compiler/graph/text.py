"""The text form of a graph: a line of Python for each node. `frontend.text` reads it back."""

import keyword
import re
import string
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from npulab.compiler.graph.names import unique_names
from npulab.compiler.graph.nodes import Node, Value, with_gaps
from npulab.compiler.graph.op import Op
from npulab.compiler.graph.weights import Fill, Weight
from npulab.simulator.program.tensors import TensorType, dtype_name

if TYPE_CHECKING:
    from npulab.compiler.graph.graph import Graph

PRINTED_ELEMENTS = 8


def format_graph(graph: "Graph") -> str:
    # The last node to carry a name is the one that gives the user's value, so it keeps the name.
    named: list[Value | Node] = [value for node in reversed(graph.nodes) for value in node.outputs]
    named += dict.fromkeys(earlier for node in graph.nodes for earlier in node.after if not earlier.outputs)
    names = dict(zip(named, unique_names(_identifier(each.name) for each in named), strict=True))
    lines = [_format_node(node, names) for node in graph.nodes]
    return "\n".join([*lines, f"return {', '.join(names[value] for value in graph.outputs.values())}".rstrip()])


def _format_node(node: Node, names: dict[Value | Node, str]) -> str:
    subgraphs = node.op.subgraphs
    arguments = [names[value] if value else "None" for value in with_gaps(node.inputs, node.absent)]
    printed_below = {*subgraphs, *(key.rstrip(string.digits) for key in subgraphs)}  # a list's members are numbered
    arguments += [f"{key}={_literal(value)}" for key, value in node.op.attributes.items() if key not in printed_below]
    if node.after:
        earlier = (names[other.output if other.outputs else other] for other in node.after)
        arguments.append(f"after=[{', '.join(earlier)}]")
    line = f"{type(node.op).__name__}({', '.join(arguments)})"
    if node.outputs:
        types = ", ".join(str(value.type) for value in node.outputs)
        line = f"{', '.join(names[value] for value in node.outputs)} = {line}  # {types}"
    elif node in names:
        line = f"{names[node]} = {line}"
    bodies = [f"    {key}:\n{textwrap.indent(str(body), ' ' * 8)}" for key, body in subgraphs.items()]
    return "\n".join([line, *bodies])


def _literal(value: Any) -> str:
    match value:
        case TensorType():
            return str(value) if value.shape else f"{dtype_name(value.dtype)}[()]"
        case np.dtype():
            return dtype_name(value)
        case Weight() if value.type.size <= PRINTED_ELEMENTS and value.small_content() is not None:
            return f"{_literal(value.type)}({value.load().tolist()})"
        case Weight(source=Fill(element)):
            return f"{_literal(value.type)}({np.frombuffer(element, value.type.dtype).item()})"
        case Weight():
            return f"{_literal(value.type)}(...)"
        case Op():
            attributes = ", ".join(f"{key}={_literal(each)}" for key, each in value.attributes.items())
            return f"{type(value).__name__}({attributes})"
    return repr(value)


def _identifier(name: str) -> str:
    word = re.sub(r"\W+", "_", name).strip("_")
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"_{word}"
