"""Unary and binary arithmetic, activations, comparisons and selection."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import add, cast, div, emit, mul, sub, unsqueeze
from npulab.compiler.frontend.tensorflow.gradients import prevented
from npulab.compiler.frontend.tensorflow.layouts import is_channels_last, pointwise
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import BOOL, FLOAT32, INT32, Operand, TranslatedTensor, constant
from npulab.compiler.graph import UnsupportedError


def where(condition: TranslatedTensor, a: Operand, b: Operand) -> TranslatedTensor:
    return emit("Where", condition, a, b)


def _log1p(x: TranslatedTensor) -> TranslatedTensor:
    """Kahan's way: the rounding of 1 + x cancels in the quotient."""
    total = add(x, 1)
    logarithm, kept = emit("Log", total), sub(total, 1)
    return where(emit("Equal", kept, 0), x, where(emit("Equal", kept, x), logarithm, mul(logarithm, div(x, kept))))


def _expm1(x: TranslatedTensor) -> TranslatedTensor:
    """Near 0, tanh keeps the digits that the difference loses."""
    half = emit("Tanh", mul(x, 0.5))
    return where(emit("Less", emit("Abs", x), 1), div(mul(half, 2), sub(1, half)), sub(emit("Exp", x), 1))


def _erfc(x: TranslatedTensor) -> TranslatedTensor:
    return sub(1, emit("Erf", x))


def _floor_mod(a: TranslatedTensor, b: TranslatedTensor) -> TranslatedTensor:
    if a.dtype.kind in "iu":
        return emit("Mod", a, b)
    rest = emit("Mod", a, b, fmod=1)
    return where(emit("Less", mul(emit("Sign", rest), emit("Sign", b)), 0), add(rest, b), rest)


def _floor_div(a: TranslatedTensor, b: TranslatedTensor) -> TranslatedTensor:
    return div(sub(a, emit("Mod", a, b)), b) if a.dtype.kind in "iu" else emit("Floor", div(a, b))


def _truncate_div(a: TranslatedTensor, b: TranslatedTensor) -> TranslatedTensor:
    quotient = div(a, b)
    return quotient if a.dtype.kind in "iu" else mul(emit("Sign", quotient), emit("Floor", emit("Abs", quotient)))


def _atan2(y: TranslatedTensor, x: TranslatedTensor) -> TranslatedTensor:
    angle = where(emit("Equal", y, 0), constant(0, y.dtype), emit("Atan", div(y, emit("Abs", x))))
    half_turn = where(emit("Less", y, 0), constant(-np.pi, y.dtype), np.pi)
    return where(emit("Less", x, 0), sub(half_turn, angle), angle)


def _shift(direction: str, a: TranslatedTensor, b: TranslatedTensor) -> TranslatedTensor:
    """ONNX shifts only unsigned integers. A signed one keeps its sign by being inverted before and after."""
    unsigned, count = np.dtype(f"u{a.dtype.itemsize}"), emit("Clip", b, 0, 8 * a.dtype.itemsize - 1)

    def shifted(x: TranslatedTensor) -> TranslatedTensor:
        return cast(emit("BitShift", cast(x, unsigned), cast(count, unsigned), direction=direction), a.dtype)

    if direction == "LEFT" or a.dtype == unsigned:
        return shifted(a)
    return where(emit("Less", a, 0), emit("BitwiseNot", shifted(emit("BitwiseNot", a))), shifted(a))


def _one_where_zero(test: TranslatedTensor, x: TranslatedTensor) -> TranslatedTensor:
    """An infinity in the result that is not chosen would still make the gradient NaN."""
    return emit("Where", emit("Equal", test, 0), 1, x)


def _unless_zero(guard: TranslatedTensor, result: TranslatedTensor) -> TranslatedTensor:
    return where(emit("Equal", guard, 0), 0, result)


def _square(x: TranslatedTensor) -> TranslatedTensor:
    return mul(x, x) if x.dtype.kind in "iu" else emit("Pow", x, 2)


def _rounding(op: str, x: TranslatedTensor) -> TranslatedTensor:
    return x if x.dtype.kind in "iu" else emit(op, x)


_ALIKE = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Elu Erf Exp Log Neg Reciprocal Relu Selu Sigmoid Sign Sin Sinh "
_ALIKE += "Softplus Softsign Sqrt Tan Tanh"
_UNARY: dict[str, Callable[[TranslatedTensor], TranslatedTensor]] = {
    **{op: partial(emit, op) for op in _ALIKE.split()},
    **{op: partial(_rounding, op) for op in ("Ceil", "Floor", "Round")},
    "Erfc": _erfc,
    "Expm1": _expm1,
    "Inv": partial(emit, "Reciprocal"),
    "Invert": partial(emit, "BitwiseNot"),
    "IsFinite": lambda x: emit("Less", emit("Abs", x), np.inf),
    "IsInf": partial(emit, "IsInf"),
    "IsNan": partial(emit, "IsNaN"),
    "Log1p": _log1p,
    "LogicalNot": partial(emit, "Not"),
    "Relu6": lambda x: emit("Clip", x, 0, 6),
    "Rint": partial(emit, "Round"),
    "Rsqrt": lambda x: emit("Reciprocal", emit("Sqrt", x)),
    "Square": _square,
}
_BINARY: dict[str, Callable[[TranslatedTensor, TranslatedTensor], TranslatedTensor]] = {
    **{op: partial(emit, op) for op in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater")},
    **{op: partial(emit, op) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")},
    **dict.fromkeys(("Mod", "TruncateMod"), partial(emit, "Mod", fmod=1)),
    "AddV2": add,
    "Atan2": _atan2,
    "DivNoNan": lambda a, b: _unless_zero(b, div(a, _one_where_zero(b, b))),
    "FloorDiv": _floor_div,
    "FloorMod": _floor_mod,
    "GreaterEqual": partial(emit, "GreaterOrEqual"),
    "LeftShift": partial(_shift, "LEFT"),
    "LessEqual": partial(emit, "LessOrEqual"),
    "LogicalAnd": partial(emit, "And"),
    "LogicalOr": partial(emit, "Or"),
    "Maximum": partial(emit, "Max"),
    "Minimum": partial(emit, "Min"),
    "MulNoNan": lambda a, b: _unless_zero(b, mul(a, b)),
    "NotEqual": lambda a, b: emit("Not", emit("Equal", a, b)),
    "RealDiv": div,
    "RightShift": partial(_shift, "RIGHT"),
    "SquaredDifference": lambda a, b: _square(sub(a, b)),
    "TruncateDiv": _truncate_div,
    "Xdivy": lambda a, b: _unless_zero(a, div(a, _one_where_zero(a, b))),
    "Xlog1py": lambda a, b: _unless_zero(a, mul(a, _log1p(_one_where_zero(a, b)))),
    "Xlogy": lambda a, b: _unless_zero(a, mul(a, emit("Log", _one_where_zero(a, b)))),
}


@translates(*_UNARY)
def unary(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return pointwise(_UNARY[node.op], x)


@translates(*_BINARY)
def binary(node: TensorFlowNode, a: TranslatedTensor, b: TranslatedTensor) -> TranslatedTensor:
    if not node.flag("incompatible_shape_error", True) and a.dims != b.dims and () not in (a.dims, b.dims):
        sizes = zip(reversed(a.dims or ()), reversed(b.dims or ()), strict=False)
        if any(len({*pair} - {None, 1}) > 1 for pair in sizes):
            return constant(node.op == "NotEqual", BOOL)
    return pointwise(_BINARY[node.op], a, b)


@translates("LeakyRelu")
def leaky_relu(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return pointwise(partial(emit, "LeakyRelu", alpha=node.real("alpha", 0.2)), x)


@translates("ApproximateEqual")
def approximate_equal(node: TensorFlowNode, a: TranslatedTensor, b: TranslatedTensor) -> TranslatedTensor:
    return pointwise(lambda a, b: emit("Less", emit("Abs", sub(a, b)), node.real("tolerance", 1e-5)), a, b)


@translates("AddN", "AccumulateNV2")
def total(node: TensorFlowNode, first: TranslatedTensor, *others: TranslatedTensor) -> TranslatedTensor:
    return pointwise(lambda *terms: reduce(add, terms), first, *others)


@translates("BiasAdd", "BiasAddV1")
def bias_add(node: TensorFlowNode, x: TranslatedTensor, bias: TranslatedTensor) -> TranslatedTensor:
    return pointwise(add, x, bias) if is_channels_last(node) else add(x, unsqueeze(bias, *range(1, x.rank - 1)))


@translates("ClipByValue")
def clip(node: TensorFlowNode, x: TranslatedTensor, low: TranslatedTensor, high: TranslatedTensor) -> TranslatedTensor:
    return pointwise(lambda x, low, high: emit("Max", emit("Min", x, high), low), x, low, high)


@translates("Select", "SelectV2")
def select(
    node: TensorFlowNode, condition: TranslatedTensor, a: TranslatedTensor, b: TranslatedTensor
) -> TranslatedTensor:
    """The first version lines a vector up with the rows, and not with the last axis."""
    if node.op == "Select" and condition.rank == 1:
        condition = unsqueeze(condition, *range(1, (b if a.dims is None else a).rank))
    return pointwise(where, condition, a, b)


@translates("Bucketize")
def bucketize(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    boundaries = constant(node.listed("boundaries", "f", "floats"), np.float64 if x.dtype != FLOAT32 else FLOAT32)
    passed = emit("GreaterOrEqual", unsqueeze(cast(x, boundaries.dtype), -1), boundaries)
    return emit("ReduceSum", cast(passed, INT32), [-1], keepdims=0)


@translates("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantised(node: TensorFlowNode, x: TranslatedTensor, *bounds: TranslatedTensor) -> TranslatedTensor:
    """The range is moved a little, so that 0 is one of its levels."""
    if bounds and len(bounds) != 2:
        raise UnsupportedError("it needs a least and a largest value")
    given = [each.known() for each in bounds] or np.array([node.real("min", -6.0), node.real("max", 6.0)])
    low, high = (np.asarray(each, FLOAT32) for each in given)
    least, most = int(node.flag("narrow_range")), 2 ** min(node.integer("num_bits", 8), 16) - 1
    step = (high - low) / np.float32(most - least)
    with np.errstate(all="ignore"):
        zero = np.floor(np.clip(np.nan_to_num(least - low / step), least, most) + np.float32(0.5))
        numbers = (least - zero) * step, (most - zero) * step, step, np.where(step, 1 / step, 0)

    def rounded(
        x: TranslatedTensor,
        low: TranslatedTensor,
        high: TranslatedTensor,
        step: TranslatedTensor,
        density: TranslatedTensor,
    ) -> TranslatedTensor:
        level = emit("Floor", add(mul(sub(emit("Max", emit("Min", x, high), low), low), density), 0.5))
        return add(mul(level, step), low)

    result = pointwise(rounded, x, *(constant(each, FLOAT32) for each in numbers))
    return prevented(result, f"{node.op} has a straight-through gradient in TensorFlow, and none here")
