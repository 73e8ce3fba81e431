"""Unary and binary arithmetic, activations, comparisons and selection."""

import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from npulab.compiler.frontend.tensorflow.gradients import prevented
from npulab.compiler.frontend.tensorflow.layouts import is_channels_last, pointwise
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import BOOL, FLOAT32, INT32
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, constant, emit, where
from npulab.compiler.graph import UnsupportedError


def _log1p(x: Tensor) -> Tensor:
    """Return log(1 + x) in Kahan's way: the rounding of 1 + x cancels in the quotient."""
    total = x + 1
    logarithm, kept = emit("Log", total), total - 1
    return where(kept.equals(0), x, where(kept.equals(x), logarithm, logarithm * (x / kept)))


def _expm1(x: Tensor) -> Tensor:
    """Return exp(x) - 1. Near 0, tanh keeps the digits that the difference loses."""
    half = emit("Tanh", x * 0.5)
    return where(abs(x) < 1, half * 2 / (1 - half), emit("Exp", x) - 1)


def _floor_mod(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind in "iu":
        return emit("Mod", a, b)
    rest = emit("Mod", a, b, fmod=1)
    return where(emit("Sign", rest) * emit("Sign", b) < 0, rest + b, rest)


def _floor_div(a: Tensor, b: Tensor) -> Tensor:
    return (a - emit("Mod", a, b)) / b if a.dtype.kind in "iu" else emit("Floor", a / b)


def _truncate_div(a: Tensor, b: Tensor) -> Tensor:
    quotient = a / b
    return quotient if a.dtype.kind in "iu" else emit("Sign", quotient) * emit("Floor", abs(quotient))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = where(y.equals(0), constant(0, y.dtype), emit("Atan", y / abs(x)))
    half_turn = where(y < 0, constant(-np.pi, y.dtype), np.pi)
    return where(x < 0, half_turn - angle, angle)


def _shift(direction: str, a: Tensor, b: Tensor) -> Tensor:
    """Shift bits. ONNX shifts only unsigned integers, so a negative one is inverted before and after."""
    unsigned, count = np.dtype(f"u{a.dtype.itemsize}"), emit("Clip", b, 0, 8 * a.dtype.itemsize - 1)

    def shifted(x: Tensor) -> Tensor:
        return emit("BitShift", x.cast(unsigned), count.cast(unsigned), direction=direction).cast(a.dtype)

    if direction == "LEFT" or a.dtype == unsigned:
        return shifted(a)
    return where(a < 0, emit("BitwiseNot", shifted(emit("BitwiseNot", a))), shifted(a))


def _one_where_zero(test: Tensor, x: Tensor) -> Tensor:
    """Return `x` with 1 where `test` is 0, since an infinity that is not chosen still makes the gradient NaN."""
    return where(test.equals(0), 1, x)


def _unless_zero(guard: Tensor, result: Tensor) -> Tensor:
    return where(guard.equals(0), 0, result)


def _square(x: Tensor) -> Tensor:
    return x * x if x.dtype.kind in "iu" else emit("Pow", x, 2)


def _rounding(op: str, x: Tensor) -> Tensor:
    return x if x.dtype.kind in "iu" else emit(op, x)


def _as_onnx(alike: str, **renamed: str) -> dict[str, Callable[..., Tensor]]:
    """Return the rules of ops that are one ONNX op each: of the same name, or of the one that is given."""
    return {op: partial(emit, renamed.get(op, op)) for op in (*alike.split(), *renamed)}


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **_as_onnx("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh Elu Relu Selu Sigmoid Softplus Softsign"),
    **_as_onnx("Abs Erf Exp Log Neg Reciprocal Sign Sqrt", Inv="Reciprocal", Rint="Round"),
    **_as_onnx("IsInf", IsNan="IsNaN", Invert="BitwiseNot", LogicalNot="Not"),
    **{op: partial(_rounding, op) for op in ("Ceil", "Floor", "Round")},
    "Erfc": lambda x: 1 - emit("Erf", x),
    "Expm1": _expm1,
    "IsFinite": lambda x: abs(x) < np.inf,
    "Log1p": _log1p,
    "Relu6": lambda x: emit("Clip", x, 0, 6),
    "Rsqrt": lambda x: emit("Reciprocal", emit("Sqrt", x)),
    "Square": _square,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **_as_onnx("Add Sub Mul Div Pow", AddV2="Add", RealDiv="Div", Maximum="Max", Minimum="Min"),
    **_as_onnx("Equal Less Greater", LessEqual="LessOrEqual", GreaterEqual="GreaterOrEqual"),
    **_as_onnx("BitwiseAnd BitwiseOr BitwiseXor", LogicalAnd="And", LogicalOr="Or"),
    **dict.fromkeys(("Mod", "TruncateMod"), partial(emit, "Mod", fmod=1)),
    "Atan2": _atan2,
    "DivNoNan": lambda a, b: _unless_zero(b, a / _one_where_zero(b, b)),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "LeftShift": partial(_shift, "LEFT"),
    "MulNoNan": lambda a, b: _unless_zero(b, a * b),
    "NotEqual": lambda a, b: ~a.equals(b),
    "RightShift": partial(_shift, "RIGHT"),
    "SquaredDifference": lambda a, b: _square(a - b),
    "TruncateDiv": _truncate_div,
    "Xdivy": lambda a, b: _unless_zero(a, a / _one_where_zero(a, b)),
    "Xlog1py": lambda a, b: _unless_zero(a, a * _log1p(_one_where_zero(a, b))),
    "Xlogy": lambda a, b: _unless_zero(a, a * emit("Log", _one_where_zero(a, b))),
}


@translates(*_UNARY)
def unary(node: NodeDef, x: Tensor) -> Tensor:
    return pointwise(_UNARY[node.op], x)


@translates(*_BINARY)
def binary(node: NodeDef, a: Tensor, b: Tensor) -> Tensor:
    if not node.flag("incompatible_shape_error", True) and a.dims != b.dims and () not in (a.dims, b.dims):
        sizes = zip(reversed(a.dims or ()), reversed(b.dims or ()), strict=False)
        if any(len({*pair} - {None, 1}) > 1 for pair in sizes):
            return constant(node.op == "NotEqual", BOOL)
    return pointwise(_BINARY[node.op], a, b)


@translates("LeakyRelu")
def leaky_relu(node: NodeDef, x: Tensor) -> Tensor:
    return pointwise(partial(emit, "LeakyRelu", alpha=node.real("alpha", 0.2)), x)


@translates("ApproximateEqual")
def approximate_equal(node: NodeDef, a: Tensor, b: Tensor) -> Tensor:
    return pointwise(lambda a, b: abs(a - b) < node.real("tolerance", 1e-5), a, b)


@translates("AddN", "AccumulateNV2")
def total(node: NodeDef, first: Tensor, *others: Tensor) -> Tensor:
    return pointwise(lambda *terms: reduce(operator.add, terms), first, *others)


@translates("BiasAdd", "BiasAddV1")
def bias_add(node: NodeDef, x: Tensor, bias: Tensor) -> Tensor:
    return pointwise(operator.add, x, bias) if is_channels_last(node) else x + bias.unsqueeze(*range(1, x.rank - 1))


@translates("ClipByValue")
def clip(node: NodeDef, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return pointwise(lambda x, low, high: emit("Max", emit("Min", x, high), low), x, low, high)


@translates("Select", "SelectV2")
def select(node: NodeDef, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Translate a Select. Its first version lines a vector up with the rows, and not with the last axis."""
    if node.op == "Select" and condition.rank == 1:
        condition = condition.unsqueeze(*range(1, (b if a.dims is None else a).rank))
    return pointwise(where, condition, a, b)


@translates("Bucketize")
def bucketize(node: NodeDef, x: Tensor) -> Tensor:
    boundaries = constant(node.listed("boundaries", "f", "floats"), np.float64 if x.dtype != FLOAT32 else FLOAT32)
    passed = x.cast(boundaries.dtype).unsqueeze(-1) >= boundaries
    return emit("ReduceSum", passed.cast(INT32), [-1], keepdims=0)


@translates("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantised(node: NodeDef, x: Tensor, *bounds: Tensor) -> Tensor:
    """Round `x` to the levels of a range, which is moved a little so that 0 is one of them."""
    if bounds and len(bounds) != 2:
        raise UnsupportedError("it needs a least and a largest value")
    given = [each.known() for each in bounds] or np.array([node.real("min", -6.0), node.real("max", 6.0)])
    low, high = (np.asarray(each, FLOAT32) for each in given)
    least, most = int(node.flag("narrow_range")), 2 ** min(node.integer("num_bits", 8), 16) - 1
    step = (high - low) / np.float32(most - least)
    with np.errstate(all="ignore"):
        zero = np.floor(np.clip(np.nan_to_num(least - low / step), least, most) + np.float32(0.5))
        numbers = (least - zero) * step, (most - zero) * step, step, np.where(step, 1 / step, 0)

    def rounded(x: Tensor, low: Tensor, high: Tensor, step: Tensor, density: Tensor) -> Tensor:
        level = emit("Floor", (emit("Max", emit("Min", x, high), low) - low) * density + 0.5)
        return level * step + low

    result = pointwise(rounded, x, *(constant(each, FLOAT32) for each in numbers))
    return prevented(result, f"{node.op} has a straight-through gradient in TensorFlow, and none here")
