"""Normalisations that ONNX's own definitions, or its reference library, get wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npulab.compiler.frontend.onnx.calls import OnnxCall
from npulab.compiler.frontend.onnx.files import dtype_of
from npulab.compiler.frontend.onnx.own import own_node, require_legal_dtypes
from npulab.compiler.graph import Node, ShapeError
from npulab.compiler.ops.activations import Reciprocal, Sqrt
from npulab.compiler.ops.arithmetic import add, div, mul, ones_for_zeros, sub
from npulab.compiler.ops.logic import cast_if_needed
from npulab.compiler.ops.normalization import LayerNormalization
from npulab.compiler.ops.reduction import ReduceL1, ReduceL2, ReduceMax, ReduceMean
from npulab.compiler.ops.shapes import axis_of, require_broadcasts_to
from npulab.compiler.ops.storage import constant, scalar

_NORMS = {"MAX": ReduceMax, "L1": ReduceL1, "L2": ReduceL2}


def layer_normalization(call: OnnxCall) -> Sequence[Node]:
    """Import it with its statistics. ONNX's take the variance as a difference of squares, which a large mean drowns."""
    node = own_node(LayerNormalization, replace(call, used_outputs=1))
    if call.used_outputs < 2:
        return [node]
    op, rank = node.op, call.operand.type.rank
    assert isinstance(op, LayerNormalization)
    average = ReduceMean(tuple(range(axis_of(op.axis, rank), rank)))
    stashed = dtype_of(op.stash_type, "its stash_type")
    with call.part("statistics"):
        x = cast_if_needed(call.operand, np.float32)
        deviation = sub(x, mean := average(x))
        factor = Reciprocal()(Sqrt()(add(average(mul(deviation, deviation)), scalar(op.epsilon, x))))
        statistics = cast_if_needed(mean, stashed), cast_if_needed(factor, stashed)
    return [node, *call.giving(node.output, *statistics)[1:]]


def scaler(call: OnnxCall) -> Sequence[Node]:
    """Import a Scaler. The reference library gives its input's dtype, and so cuts the results for integers."""
    require_legal_dtypes(call)
    x, wide = call.operand, np.float64 if call.operand.dtype == np.float64 else np.float32
    with call.part("scale"):
        y = cast_if_needed(x, wide)
        for name, apply in (("offset", sub), ("scale", mul)):
            if values := call.attributes.get(name):
                factor = constant(values if len(values) > 1 else values[0], wide)
                require_broadcasts_to(factor.type, x.shape, f"the {name}")
                y = apply(y, factor)
        y = cast_if_needed(y, np.float32)
    return call.giving(y)


def normalizer(call: OnnxCall) -> Sequence[Node]:
    """Import a Normalizer. The reference library divides by the largest magnitude, not value, and takes no vector."""
    require_legal_dtypes(call)
    if (norm := call.attributes.get("norm", "MAX")) not in _NORMS:
        raise ShapeError(f"its norm {norm!r} is not one of {', '.join(_NORMS)}")
    with call.part("norm"):
        x = cast_if_needed(call.operand, np.float32)
        y = div(x, ones_for_zeros(_NORMS[norm]((-1,))(x)))
    return call.giving(y)
