"""Reads the text form that a graph prints. It is Python's syntax, but it is only parsed and never run."""

import ast
import textwrap
from typing import Any

import numpy as np

from npulab.compiler.graph import Graph, Op, Origin, Value, Weight, origin
from npulab.compiler.graph.registry import OPS, is_built_in
from npulab.compiler.ops.control import Expansion, expand
from npulab.compiler.ops.storage import Input
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import TensorType, dtype_named


def parse_graph(text: str) -> Graph:
    """Return the graph that a text describes.

    `f32[2,3]` is a type, `f32[2]([1, 2])` a weight, `f32[2](0)` a filled one and `f32[2](...)` a weightless one.
    """
    values: dict[str, Value] = {}
    named: dict[str, Expansion] = {}
    nodes: list[Expansion] = []
    outputs: dict[str, Value] = {}
    for statement in _statements(text):
        try:
            match statement:
                case ast.Assign([targets], ast.Call() as call):
                    names = _names(targets)
                    nodes.append(node := _node(call, names, values, named))
                    named |= dict.fromkeys(names, node)  # a node with no outputs has a name only for `after`
                    if node.outputs and len(node.outputs) != len(names):
                        raise ValueError(f"it gives {len(node.outputs)} output(s)")
                    values.update(zip(names, node.outputs, strict=False))
                case ast.Expr(ast.Call() as call):
                    nodes.append(_node(call, (), values, named))
                case ast.Return(results):
                    outputs = {name: values[name] for name in (_names(results) if results else ())}
                case _:
                    raise ValueError("expected a node or a return")
        except (InputError, KeyError, OverflowError, TypeError, ValueError) as error:
            reason = f"{error} is not defined" if isinstance(error, KeyError) else error
            raise InputError(f"line {statement.lineno}, `{ast.unparse(statement)}`: {reason}") from None
    inputs = tuple(value for node in nodes for value in node.outputs if isinstance(value.op, Input))
    return Graph(inputs, outputs, tuple(effect for node in nodes for effect in node.effects))


def _statements(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(textwrap.dedent(text)).body
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}, `{(error.text or '').strip()}`: {error.msg}") from None


def _names(expression: ast.expr) -> tuple[str, ...]:
    return tuple(map(ast.unparse, expression.elts if isinstance(expression, ast.Tuple | ast.List) else [expression]))


def _node(call: ast.Call, names: tuple[str, ...], values: dict[str, Value], named: dict[str, Expansion]) -> Expansion:
    keywords = {keyword.arg or "": keyword.value for keyword in call.keywords}
    after = _names(keywords.pop("after")) if "after" in keywords else ()
    op = _op(ast.unparse(call.func), {key: _literal(value) for key, value in keywords.items()})
    arguments = [None if word == "None" else values[word] for word in map(ast.unparse, call.args)]
    name = names[0] if names else op.type_name
    with origin(Origin(name, names, (name,), op.type_name)):
        return expand(op, arguments, [end for earlier in after for end in named[earlier].ends])


def _op(name: str, attributes: dict[str, Any]) -> Op:
    kind = OPS[name]
    return kind(**attributes) if is_built_in(kind) else kind.from_attributes(attributes)


def _literal(expression: ast.expr) -> Any:
    match expression:
        case ast.Name("inf" | "nan" as word):
            return float(word)
        case ast.UnaryOp(ast.USub(), operand):
            return -_literal(operand)
        case ast.List(elements) | ast.Tuple(elements):
            return tuple(map(_literal, elements))
        case ast.Name(dtype):
            return dtype_named(dtype)
        case ast.Subscript(ast.Name(dtype), dims):
            shape = ast.literal_eval(dims)
            return TensorType(dtype_named(dtype), shape if isinstance(shape, tuple) else (shape,))
        case ast.Call(ast.Subscript() as declared, [contents]):
            type, numbers = _literal(declared), _literal(contents)
            if isinstance(numbers, tuple):
                return Weight.of(np.array(numbers, type.dtype).reshape(type.shape))
            return Weight(type) if numbers is ... else Weight.filled(type, numbers)
        case ast.Call(ast.Name(op), [], keywords) if op in OPS:
            return OPS[op](**{keyword.arg or "": _literal(keyword.value) for keyword in keywords})
    return ast.literal_eval(expression)
