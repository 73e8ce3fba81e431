"""Turns an upgraded ONNX node into our ops: by its name where we have that op, and by the fallback where not."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
import onnx

from npulab.compiler.frontend.onnx.calls import Call, constant, known
from npulab.compiler.frontend.onnx.files import dtype_of
from npulab.compiler.frontend.onnx.reference import fall_back
from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value, Weight
from npulab.compiler.graph.op import OPS
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.pooling import MaxPool, MaxPoolIndices
from npulab.compiler.ops.random import Dropout, Random
from npulab.compiler.ops.storage import Constant
from npulab.compiler.ops.views import Identity
from npulab.simulator.tensors import TensorType, dtype_name

DTYPE_ATTRIBUTES = ("to", "dtype")


def own_op(domain: str, op_type: str) -> type[Op] | None:
    kind = OPS.get(op_type)
    return kind if kind and kind.domain == domain else None


def translate(call: Call) -> Sequence[Node]:
    """The nodes whose outputs, taken in order, are the call's."""
    if special := _SPECIAL.get((call.domain, call.op_type)):
        return special(call)
    kind = own_op(call.domain, call.op_type)
    if kind is None:
        return [fall_back(call)]
    try:
        return [_own_node(kind, call)]
    except UnsupportedError:
        if call.domain or issubclass(kind, Random):  # the reference library's draws cannot be repeated
            raise
        return [fall_back(call)]


def _own_node(kind: type[Op], call: Call) -> Node:
    """An input that the op has as a field steers it, and must be known now: a target shape, axes, a bound."""
    _require_legal_dtypes(call)
    attributes = {key: _attribute(key, value) for key, value in call.attributes.items()}
    arguments = []
    for position, value in enumerate(call.inputs):
        name = _parameter(call.domain, call.op_type, position).name
        if not kind.has_attribute(name):
            arguments.append(value)
        elif value and (value.type.size or _is_list(kind, name)):
            if value.type.size > 1 and not _is_list(kind, name):
                raise ShapeError(f"its input {name!r} must be one number, got {value.type}")
            elements = np.ravel(np.array(known(value), object)).tolist()
            attributes[name] = elements if _is_list(kind, name) else elements[0]
    while arguments and arguments[-1] is None:
        arguments.pop()
    op = kind.from_attributes(attributes)
    if call.domain:  # it has no schema to have counted its inputs
        _require_inputs(op, arguments)
    node = op.node(*arguments)
    if len(node.outputs) < call.used_outputs:
        raise UnsupportedError(f"it gives {len(node.outputs)} output(s), but {call.used_outputs} are read")
    return node


def _attribute(name: str, value: Any) -> Any:
    if name in DTYPE_ATTRIBUTES:
        return dtype_name(dtype_of(value, f"its attribute {name!r}"))
    return value.load().tolist() if isinstance(value, Weight) else value


class _Parameter(NamedTuple):
    name: str = ""
    types: Collection[str] = ()
    """As ONNX writes them, such as `tensor(float)`. Empty if there is no schema to restrict them."""


@cache
def _parameter(domain: str, op_type: str, position: int) -> _Parameter:
    if not onnx.defs.has(op_type, domain):
        return _Parameter()
    inputs = onnx.defs.get_schema(op_type, domain).inputs
    formal = inputs[min(position, len(inputs) - 1)]  # the last may repeat
    return _Parameter(formal.name, formal.types)


def _require_legal_dtypes(call: Call) -> None:
    """NumPy would take the square root of integers, say, and the result would be silently cut."""
    for position, value in enumerate(call.inputs):
        name, types = _parameter(call.domain, call.op_type, position)
        if value and types and _onnx_type(value.dtype) not in types:
            raise ShapeError(f"its input {name!r} cannot be {value.type}; cast {value.name!r} first")


@cache
def _onnx_type(dtype: np.dtype[Any]) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


def _require_inputs(op: Op, arguments: Sequence[Value | None]) -> None:
    try:
        inspect.signature(op.infer).bind(*filter(None, arguments))
    except TypeError as error:
        raise ShapeError(f"it has the wrong inputs: {error}") from None


_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def _is_list(kind: type, field: str) -> bool:
    hint = _hints(kind)[field]
    return any(get_origin(option) is tuple for option in (hint, *get_args(hint)))


def _constant(call: Call) -> Sequence[Node]:
    match list(call.attributes.items()):
        case [(_, Weight() as weight)]:
            return [Constant(weight).node()]
        case [("value_int" | "value_ints", values)]:
            return [constant(values, np.int64).node]
        case [("value_float" | "value_floats", values)]:
            return [constant(values, np.float32).node]
    raise UnsupportedError("it needs exactly one numeric value")


def _constant_of_shape(call: Call) -> Sequence[Node]:
    shape, element = (
        tuple(np.ravel(known(call.operand)).astype(int).tolist()),
        call.attributes.get("value", Weight.of(0, np.float32)),
    )
    if min(shape, default=0) < 0 or element.type.size != 1:
        raise ShapeError(f"cannot fill a shape of {list(shape)} with a {element.type}")
    # With a shape that is written out, it declares a weight; with a computed one, it is a mask or the like.
    name = call.first_output if isinstance(call.operand.op, Constant) else ""
    return [Constant(Weight.filled(TensorType(element.type.dtype, shape), element.load()), name).node()]


def _cast_like(call: Call) -> Sequence[Node]:
    x, like = filter(None, call.inputs)
    try:
        return [Cast(like.dtype).node(x)]
    except UnsupportedError:
        return [fall_back(call)]


def _dropout(call: Call) -> Sequence[Node]:
    if (training := call.input(2)) and np.any(known(training)):
        return [_own_node(Dropout, call)]
    x = call.operand
    mask = Weight.filled(x.type if call.version < 10 else x.type.with_dtype(bool), 1)
    return [Identity().node(x), Constant(mask).node()]


def _max_pool(call: Call) -> Sequence[Node]:
    """The reference library's indices are often wrong, so it is never asked."""
    pool = _own_node(MaxPool, replace(call, used_outputs=1))
    assert isinstance(pool.op, MaxPool)
    return pool, MaxPoolIndices(pool.op).node(call.operand, pool.output)


_SPECIAL: dict[tuple[str, str], Callable[[Call], Sequence[Node]]] = {
    ("", "Constant"): _constant,
    ("", "ConstantOfShape"): _constant_of_shape,
    ("", "CastLike"): _cast_like,
    ("", "Dropout"): _dropout,
    ("", "MaxPool"): _max_pool,
}
