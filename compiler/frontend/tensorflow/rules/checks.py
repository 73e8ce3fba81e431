"""Ops that stop a run."""

from npulab.compiler.frontend.tensorflow.checks import require
from npulab.compiler.frontend.tensorflow.emitting import emit, part, pick, shape_of, vector
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.protos import STRING
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import BOOL, TranslatedTensor, constant
from npulab.compiler.graph import ShapeError

_LONGEST_MESSAGE = 400


@translates("NoOp")
def nothing(node: TensorFlowNode) -> list[TranslatedTensor]:
    return []


@translates("Assert")
def assertion(node: TensorFlowNode, condition: TranslatedTensor, *shown: TranslatedTensor) -> list[TranslatedTensor]:
    """Of what TensorFlow would show, it keeps the words."""
    if condition.dtype != BOOL:
        raise ShapeError(f"its condition must be of bool, got {condition.dtype.name}")
    words = [text for each in shown if each.dtype == STRING for text in each.known().flat if not text.endswith("= ")]
    require(
        condition,
        " ".join(" ".join(words).split()).removesuffix(":").encode(errors="replace").decode()[:_LONGEST_MESSAGE],
    )
    return []


@translates("CheckNumerics", "CheckNumericsV2")
def check_numerics(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    values = x.first or x
    is_finite = emit("Not", emit("Or", emit("IsNaN", values), emit("IsInf", values)))
    require(is_finite, f"{x.name!r} holds a NaN or an infinity: {node.text('message', '')}".removesuffix(": "))
    return x


@translates("EnsureShape")
def ensure_shape(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    if (dims := node.dims("shape")) is None:
        return x
    message = f"{x.name!r} must have the shape {[-1 if size is None else size for size in dims]}"
    if x.dims is not None and len(x.dims) != len(dims):
        require(constant(False, BOOL), message)
        return x
    if x.dims is None:  # a size that the tensor lacks is -1, and so must the one after the last be
        found = part(vector(shape_of(x), *[-1] * (len(dims) + 1)), 0, len(dims) + 1)
        wanted = {at: size for at, size in enumerate((*dims, -1)) if size is not None}
        require(emit("GreaterOrEqual", part(found, 0, len(dims)), 0), message)
    else:
        found = shape_of(x)
        wanted = {at: size for at, size in enumerate(dims) if size not in (None, x.dims[at])}
    if wanted:
        require(emit("Equal", pick(found, list(wanted)), constant(list(wanted.values()))), message)
    if x.dims is not None:
        return x
    result = emit("Identity", x)
    result.dims = dims
    return result
