"""What scales and shifts a convolution's channels by constants goes into its filters and bias, unread."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from npulab.compiler.graph import Op, Origin, Value, Weight, origin
from npulab.compiler.graph.weights import Expression
from npulab.compiler.ops.arithmetic import Add, Mul
from npulab.compiler.ops.convolution import Conv, ConvTranspose
from npulab.compiler.ops.normalization import BatchNormalization
from npulab.compiler.ops.storage import Constant
from npulab.compiler.passes.fusion.matching import either_order
from npulab.simulator.program.tensors import Array, is_float

_MAX_STEPS = 4
"""A bias, a batch norm, and the separate scale and shift that models from Caffe have."""


def fold_batch_norm(value: Value) -> Value | None:
    steps: list[tuple[Op, Sequence[Value]]] = []
    while len(steps) < _MAX_STEPS and (step := _by_channel(value)):
        steps.insert(0, (value.op, step[1:]))
        value = step[0]
    match value:
        case Value(Conv() | ConvTranspose() as conv, [x, w, *bias]) if steps and type(conv) in (Conv, ConvTranspose):
            pass
        case _:
            return None
    steps = [(Add(), bias)] * len(bias) + steps
    constants = tuple(each.weight for _, operands in steps for each in operands if each.weight)
    if not (w.weight and all(each.weight for each in bias) and is_float(w.dtype)):
        return None
    recipe = tuple((op, len(operands)) for op, operands in steps)
    affine, vector = partial(_compose, recipe, value.shape[1]), w.type.with_shape(value.shape[1:2])
    if any(not isinstance(op, Add) for op, _ in steps):
        scale = Weight(vector.with_dtype(np.float64), Expression(affine, constants, 0, lambda: recipe))
        scaled = Expression(partial(_scale_filters, conv), (w.weight, scale), 0, lambda: ("scale filters", conv))
        w = _constant("filters", Weight(w.type, scaled))
    shift = Expression(lambda arrays: [affine(arrays)[1].astype(vector.dtype)], constants, 0, lambda: ("shift", recipe))
    return conv(x, w, _constant("bias", Weight(vector, shift)))


def _by_channel(value: Value) -> Sequence[Value]:
    """The tensor and the constants of an op that treats every element of a channel alike."""
    match value:
        case Value(BatchNormalization(training_mode=False), [_, *constants]) if all(c.weight for c in constants):
            return value.inputs if len(constants) == 4 else ()
    for x, other in (*either_order(value, Add), *either_order(value, Mul)):
        aligned = (1,) * (value.type.rank - other.type.rank) + other.shape
        if other.weight and x.shape == value.shape and all(size == 1 for size in (*aligned[:1], *aligned[2:])):
            return x, other
    return ()


def _compose(steps: Sequence[tuple[Op, int]], channels: int, constants: Sequence[Array]) -> tuple[Array, Array]:
    """The one scale and shift that `steps` amount to. Each takes as many of the constants as it says."""
    scale, shift = np.ones(channels), np.zeros(channels)
    vectors = (constant.astype(np.float64).ravel() for constant in constants)
    with np.errstate(all="ignore"):
        for op, count in steps:
            match op, [next(vectors) for _ in range(count)]:
                case BatchNormalization(epsilon), [gain, bias, mean, variance]:
                    factor = gain / np.sqrt(variance + epsilon)
                    scale, shift = scale * factor, (shift - mean) * factor + bias
                case Mul(), [factor]:
                    scale, shift = scale * factor, shift * factor
                case Add(), [bias]:
                    shift = shift + bias
    return scale, shift


def _scale_filters(conv: Conv | ConvTranspose, operands: Sequence[Array]) -> list[Array]:
    w, scale = operands
    by_channel: Array
    if isinstance(conv, Conv):
        by_channel, scale = w.reshape(len(w), -1), scale.reshape(-1, 1)
    else:  # its filters are [inputs, outputs of a group, ...]
        by_channel = w.reshape(conv.group, len(w) // conv.group, w.shape[1], -1)
        scale = scale.reshape(conv.group, 1, -1, 1)
    wide = np.float64 if w.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        return [(by_channel.astype(wide, copy=False) * scale.astype(wide)).astype(w.dtype, copy=False).reshape(w.shape)]


def _constant(name: str, weight: Weight) -> Value:
    with origin(Origin(name)):
        return Constant(weight)()
