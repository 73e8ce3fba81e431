"""Gated linear units: SwiGLU and GeGLU."""

from npulab.compiler.graph import Value
from npulab.compiler.ops.activations import Gelu, Sigmoid, Swish
from npulab.compiler.ops.arithmetic import Mul
from npulab.compiler.ops.gated import GatedUnit, GeGLU, SwiGLU
from npulab.compiler.passes.fusion.matching import either_order
from npulab.simulator.program.tensors import is_float


def fuse_gated_unit(value: Value) -> Value | None:
    """`activation(gate) * x`, where both are activations of one shape."""
    for opened, x in either_order(value, Mul):
        if opened.type == x.type and is_float(x.dtype) and not x.weight and (found := _activation(opened)):
            unit, gate = found
            return unit(gate, x)
    return None


def _activation(value: Value) -> tuple[GatedUnit, Value] | None:
    match value:
        case Value(Swish(alpha), [gate]):
            return SwiGLU(alpha), gate
        case Value(Gelu(approximate), [gate]):
            return GeGLU(approximate), gate
    for gate, share in either_order(value, Mul):
        if isinstance(share.op, Sigmoid) and share.inputs == (gate,):
            return SwiGLU(), gate
    return None
