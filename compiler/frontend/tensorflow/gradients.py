"""Gradient barriers, for where TensorFlow's gradient is not the derivative of what an op computes."""

from dataclasses import replace
from typing import TypeVar, cast

from npulab.compiler.frontend.tensorflow.layouts import pass_through
from npulab.compiler.frontend.tensorflow.lists import TensorList, Value
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.simulator.program.tensors import is_float

T = TypeVar("T", bound=Value)
_OVERRIDE = "_gradient_op_type"


def stopped(x: T) -> T:
    return _behind("StopGradient", x)


def prevented(x: T, reason: str) -> T:
    return _behind("PreventGradient", x, reason=reason)


def overridden(node: NodeDef) -> str | None:
    """Return the name of a gradient that was registered in place of the op's own. A call's own does not count."""
    name = node.text(_OVERRIDE, "")
    return name if name and name != node.op and not name.startswith("PartitionedCall") else None


def _behind(op: str, x: T, **attributes: str) -> T:
    value: Value = x
    if isinstance(value, TensorList):
        return cast(T, replace(value, held=value.held and _behind(op, value.held, **attributes)))
    may_have_gradient = is_float(value.dtype) and not value.is_sequence and (value.stored is None or value.is_weight)
    return cast(T, pass_through(op, value, **attributes)) if may_have_gradient else x
