"""GELU, exact or by tanh, however its factors are ordered."""

import math
from itertools import product
from typing import Literal

from numpy.polynomial import Polynomial

from npulab.compiler.graph import Value
from npulab.compiler.ops.activations import Erf, Gelu, Tanh
from npulab.compiler.ops.arithmetic import Add, Div, Mul, Pow
from npulab.compiler.passes.fusion.matching import either_order, is_close, number, scalings
from npulab.simulator.program.tensors import is_float

_MAX_DEPTH = 5


def fuse_gelu(value: Value) -> Value | None:
    """`x * (1 + gate(x)) / 2`."""
    if not is_float(value.dtype):
        return None
    for both, outer in scalings(value):
        for left, right in either_order(both, Mul):
            for (x, first), (opened, second) in product(scalings(left), scalings(right)):
                for gate, one in either_order(opened, Add):
                    if outer * first * second == 1 / 2 and number(one) == 1 and (form := _form(gate, x)):
                        return Gelu(form)(x)
    return None


def _form(gate: Value, x: Value) -> Literal["none", "tanh"] | None:
    match gate:
        case Value(Erf(), [argument]) if _has_coefficients(argument, x, 0, 1 / math.sqrt(2)):
            return "none"
        case Value(Tanh(), [argument]) if _has_coefficients(argument, x, 0, Gelu.SCALE, 0, Gelu.SCALE * Gelu.CUBIC):
            return "tanh"
    return None


def _has_coefficients(value: Value, x: Value, *wanted: float) -> bool:
    found = _polynomial(value, x, _MAX_DEPTH).coef.astype(float)
    return len(found) == len(wanted) and all(is_close(a, b, x) for a, b in zip(found, wanted, strict=True))


def _polynomial(value: Value, x: Value, depth: int) -> Polynomial:
    """`value` in powers of `x`. What is no such polynomial has a NaN for a coefficient."""
    if value is x:
        return Polynomial([0, 1])
    if (constant := number(value)) is not None and math.isfinite(constant):
        return Polynomial([constant])
    match value if depth else None:
        case Value(Add(), [a, b]):
            return _polynomial(a, x, depth - 1) + _polynomial(b, x, depth - 1)
        case Value(Mul(), [a, b]):
            return _polynomial(a, x, depth - 1) * _polynomial(b, x, depth - 1)
        case Value(Div(), [a, b]) if divisor := number(b):
            return _polynomial(a, x, depth - 1) / divisor
        case Value(Pow(), [a, b]) if (exponent := number(b)) and exponent in (2, 3):
            return _polynomial(a, x, depth - 1) ** int(exponent)
    return Polynomial([math.nan])
