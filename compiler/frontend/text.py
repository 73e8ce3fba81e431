"""Reads the text form that a graph prints. It is Python's syntax, but it is only parsed and never run."""

import ast
import textwrap
from typing import Any

import numpy as np

from npulab.compiler import ops
from npulab.compiler.graph import Graph, Node, Origin, Value, Weight, origin
from npulab.compiler.graph.op import OPS
from npulab.simulator.errors import InputError
from npulab.simulator.tensors import TensorType, dtype_named


def parse_graph(text: str) -> Graph:
    """`f32[2,3]` is a type, `f32[2]([1, 2])` a weight, `f32[2](0)` a filled one and `f32[2](...)` a weightless one."""
    values: dict[str, Value] = {}
    nodes: list[Node] = []
    outputs: dict[str, Value] = {}
    for statement in ast.parse(textwrap.dedent(text)).body:
        try:
            match statement:
                case ast.Assign([targets], ast.Call() as call):
                    names = _names(targets)
                    nodes.append(_node(call, names, values))
                    values.update(zip(names, nodes[-1].outputs, strict=True))
                case ast.Expr(ast.Call() as call):
                    nodes.append(_node(call, (), values))
                case ast.Return(results):
                    outputs = {name: values[name] for name in (_names(results) if results else ())}
                case _:
                    raise ValueError("expected a node or a return")
        except (InputError, KeyError, TypeError, ValueError) as error:
            reason = f"{error} is not defined" if isinstance(error, KeyError) else error
            raise InputError(f"line {statement.lineno}, `{ast.unparse(statement)}`: {reason}") from None
    inputs = tuple(node.output for node in nodes if isinstance(node.op, ops.storage.Input))
    return Graph(inputs, outputs, tuple(node for node in nodes if node.op.has_effect))


def _names(expression: ast.expr) -> tuple[str, ...]:
    return tuple(map(ast.unparse, expression.elts if isinstance(expression, ast.Tuple | ast.List) else [expression]))


def _node(call: ast.Call, names: tuple[str, ...], values: dict[str, Value]) -> Node:
    keywords = {keyword.arg or "": keyword.value for keyword in call.keywords}
    after = [values[name].node for name in _names(keywords.pop("after"))] if "after" in keywords else []
    op = OPS[ast.unparse(call.func)](**{key: _literal(value) for key, value in keywords.items()})
    name = names[0] if names else op.type_name
    with origin(Origin(name, names, (name,))):
        return op.node(*(None if word == "None" else values[word] for word in map(ast.unparse, call.args)), after=after)


def _literal(expression: ast.expr) -> Any:
    match expression:
        case ast.Name(dtype):
            return dtype_named(dtype)
        case ast.Subscript(ast.Name(dtype), dims):
            shape = ast.literal_eval(dims)
            return TensorType(dtype_named(dtype), shape if isinstance(shape, tuple) else (shape,))
        case ast.Call(ast.Subscript() as declared, [contents]):
            type, elements = _literal(declared), ast.literal_eval(contents)
            if isinstance(elements, list):
                return Weight.of(np.reshape(elements, type.shape), type.dtype)
            return Weight(type) if elements is ... else Weight.filled(type, elements)
        case ast.Call(ast.Name(op), [], keywords) if op in OPS:
            return OPS[op](**{keyword.arg or "": _literal(keyword.value) for keyword in keywords})
    return ast.literal_eval(expression)
