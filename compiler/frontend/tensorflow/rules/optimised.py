"""The ops that TensorFlow's own optimisers leave in a frozen graph: fused ones, and weights in eight bits."""

import operator
from functools import partial

import numpy as np

from npulab.compiler.frontend.tensorflow.gradients import stopped
from npulab.compiler.frontend.tensorflow.layouts import on_image, pointwise
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import FLOAT32
from npulab.compiler.frontend.tensorflow.registry import RULES, translates
from npulab.compiler.frontend.tensorflow.rules.elementwise import bias_add, unary
from npulab.compiler.frontend.tensorflow.rules.resizing import resize_bilinear
from npulab.compiler.frontend.tensorflow.rules.shapes import mirror_pad
from npulab.compiler.frontend.tensorflow.rules.windows import convolution
from npulab.compiler.frontend.tensorflow.tensors import Tensor, emit
from npulab.compiler.graph import UnsupportedError

_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid")


@translates("FusedPadConv2D")
def pad_and_convolve(node: NodeDef, x: Tensor, paddings: Tensor, w: Tensor) -> Tensor:
    return convolution(node, mirror_pad(node, x, paddings), w)


@translates("FusedResizeAndPadConv2D")
def resize_pad_and_convolve(node: NodeDef, x: Tensor, size: Tensor, paddings: Tensor, w: Tensor) -> Tensor:
    return pad_and_convolve(node, resize_bilinear(node, x, size), paddings, w)


@translates("_FusedConv2D", "_FusedDepthwiseConv2dNative", "_FusedMatMul")
def with_epilogue(node: NodeDef, x: Tensor, w: Tensor, *operands: Tensor) -> Tensor:
    (y,), rest = RULES[node.op.removeprefix("_Fused")](node, [x, w]), list(operands)
    assert isinstance(y, Tensor)
    for op in (each.decode(errors="replace") for each in node.listed("fused_ops", "s", "strings")):
        if op == "BiasAdd":
            y = bias_add(node, y, rest.pop(0))
        elif op == "Add":
            y = pointwise(operator.add, y, rest.pop(0))
        elif op == "FusedBatchNorm":
            y = on_image(node, y, 4, partial(_normalised, rest[:4], node.real("epsilon", 1e-4)))
        elif op == "LeakyRelu":
            y = pointwise(partial(emit, op, alpha=node.real("leakyrelu_alpha", 0.2)), y)
        elif op in _ACTIVATIONS:
            y = unary(NodeDef(node.name, op), y)
        else:
            raise UnsupportedError(f"it fuses {op}")
    return y


def _normalised(vectors: list[Tensor], epsilon: float, y: Tensor) -> Tensor:
    return emit("BatchNormalization", y, *vectors[:2], *map(stopped, vectors[2:]), epsilon=epsilon)


@translates("Dequantize")
def dequantize(node: NodeDef, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if node.integer("axis", -1) != -1 or x.dtype.kind not in "iu":
        raise UnsupportedError("it has a range for each channel, or takes no integers")
    mode, levels = node.choice("mode", ("MIN_COMBINED", "MIN_FIRST", "SCALED"), "MIN_COMBINED"), np.iinfo(x.dtype)
    x = x.cast(FLOAT32)
    if mode == "SCALED":
        step = high / levels.max
        return x * (emit("Max", low / (levels.min + node.flag("narrow_range")), step) if levels.min else step)
    step = (high - low) / (levels.max - levels.min)
    start = emit("Round", low / step) * step if mode == "MIN_FIRST" else low
    return (x - levels.min) * step + start
