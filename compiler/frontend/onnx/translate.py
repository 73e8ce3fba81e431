"""Turns an upgraded ONNX node into our ops: a kernel of ours, the function that defines it, or the fallback."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx

from npulab.compiler.frontend.onnx.calls import Call
from npulab.compiler.frontend.onnx.functions import definition
from npulab.compiler.frontend.onnx.own import own_node, own_op
from npulab.compiler.frontend.onnx.reference import fall_back
from npulab.compiler.frontend.onnx.special import SPECIAL
from npulab.compiler.graph import Node, UnsupportedError, Value
from npulab.compiler.ops.random import Random

NEVER_FALL_BACK = ("Constant", "ConstantOfShape", "MaxPool")
"""The reference library's indices of a MaxPool are often wrong, and it can add nothing for constants."""


def translate(call: Call, expand: Callable[[Call, onnx.ModelProto], Sequence[Value]]) -> Sequence[Node]:
    """The nodes whose outputs, taken in order, are the call's. `expand` imports a function's body."""
    kind = own_op(call.domain, call.op_type)
    try:
        if special := SPECIAL.get(f"{call.domain}.{call.op_type}".lstrip(".")):
            return special(call)
        if kind:
            return [own_node(kind, call)]
    except UnsupportedError:
        is_random = kind and issubclass(kind, Random)  # the reference library's draws cannot be repeated
        if call.domain or is_random or call.op_type in NEVER_FALL_BACK:
            raise
    if body := definition(call):
        with suppress(UnsupportedError):  # it has a loop, say
            return call.giving(*expand(call, body))
    return [fall_back(call)]
