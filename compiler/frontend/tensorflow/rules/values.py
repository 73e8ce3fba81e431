"""Ops that make a tensor, or hand one on."""

from collections.abc import Sequence

import numpy as np

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    count_to,
    div,
    emit,
    filled,
    mul,
    reshape,
    shape_of,
    sub,
    unsqueeze,
)
from npulab.compiler.frontend.tensorflow.gradients import prevented, stopped
from npulab.compiler.frontend.tensorflow.layouts import pointwise
from npulab.compiler.frontend.tensorflow.lists import Value
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.protos import STRING
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import BOOL, INT32, INT64, TranslatedTensor, constant
from npulab.compiler.graph import ShapeError, UnsupportedError


@translates("Const", "HostConst")
def const(node: TensorFlowNode) -> TranslatedTensor:
    values = node.array("value")
    if values.dtype == STRING:
        values = np.frompyfunc(lambda text: text.decode(errors="surrogateescape"), 1, 1)(values)
        return constant(values, STRING)
    tensor = constant(values, values.dtype)
    tensor.is_weight = True
    return tensor


@translates("Identity", "RefIdentity", "Snapshot", "GuaranteeConst", "DeepCopy")
@translates("DebugIdentity", "DebugIdentityV2", "PlaceholderWithDefault")
def identity(node: TensorFlowNode, x: Value) -> Value:
    return x


@translates("StopGradient")
def stop_gradient(node: TensorFlowNode, x: Value) -> Value:
    return stopped(x)


@translates("PreventGradient")
def prevent_gradient(node: TensorFlowNode, x: Value) -> Value:
    return prevented(x, f"PreventGradient forbids a gradient: {node.text('message', '')}".removesuffix(": "))


@translates("Placeholder", "PlaceholderV2")
def unfed(node: TensorFlowNode) -> TranslatedTensor:
    """The graph's inputs never come here."""
    raise UnsupportedError(f"a placeholder of {node.dtype('dtype').name} cannot be fed inside a function")


@translates("IdentityN")
def identities(node: TensorFlowNode, *values: Value) -> Sequence[Value]:
    return values


@translates("Print")
def unprinted(node: TensorFlowNode, x: TranslatedTensor, *shown: TranslatedTensor) -> TranslatedTensor:
    return x


@translates("Cast")
def converted(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    if node.flag("Truncate"):
        raise UnsupportedError("it truncates instead of rounding")
    return pointwise(lambda x: cast(x, node.dtype("DstT")), x)


@translates("Shape", "ShapeN")
def shapes(node: TensorFlowNode, *tensors: TranslatedTensor) -> list[TranslatedTensor]:
    return [cast(shape_of(x), node.dtype("out_type", INT32)) for x in tensors]


@translates("Size")
def size(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return cast(emit("ReduceProd", shape_of(x), keepdims=0), node.dtype("out_type", INT32))


@translates("Rank")
def rank(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return cast(emit("Size", shape_of(x)), INT32) if x.dims is None else constant(x.rank, INT32)


@translates("Fill")
def fill(node: TensorFlowNode, shape: TranslatedTensor, element: TranslatedTensor) -> TranslatedTensor:
    return emit("Expand", element, cast(shape, INT64))


@translates("ZerosLike", "OnesLike")
def alike(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    return filled(shape_of(x), node.op == "OnesLike", x.dtype)


@translates("Range")
def counted(
    node: TensorFlowNode, start: TranslatedTensor, limit: TranslatedTensor, delta: TranslatedTensor
) -> TranslatedTensor:
    if delta.value is not None and not delta.value.all():
        raise ShapeError("it cannot count in steps of 0")
    return emit("Range", start, limit, delta)


@translates("LinSpace")
def evenly_spaced(
    node: TensorFlowNode, start: TranslatedTensor, stop: TranslatedTensor, count: TranslatedTensor
) -> TranslatedTensor:
    step = div(sub(stop, start), cast(emit("Max", sub(count, 1), 1), start.dtype))
    return add(start, mul(cast(count_to(count), start.dtype), step))


@translates("OneHot")
def one_hot(
    node: TensorFlowNode,
    indices: TranslatedTensor,
    depth: TranslatedTensor,
    on: TranslatedTensor,
    off: TranslatedTensor,
) -> TranslatedTensor:
    """A negative index marks nothing, where ONNX's would count from the end."""
    axis = node.integer("axis", -1)
    classes = reshape(count_to(depth), [-1] + [1] * (0 if axis == -1 else indices.rank - axis))
    marked = emit("Equal", unsqueeze(cast(indices, INT64), axis), classes)
    return (
        emit("Or", emit("And", marked, on), emit("And", emit("Not", marked), off))
        if on.dtype == BOOL
        else emit("Where", marked, on, off)
    )
