"""Random ops. They draw from the run's seed, so their values are not TensorFlow's."""

import numpy as np
from onnx import helper

from npulab.compiler.frontend.tensorflow.emitting import add, cast, emit, filled, mul, sub
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.protos import NumpyType
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import FLOAT32, INT64, TranslatedTensor, constant

_FLOAT64 = np.dtype(np.float64)


def _drawn(op: str, shape: TranslatedTensor, dtype: NumpyType) -> TranslatedTensor:
    if shape.value is not None and shape.integers():
        return emit(op, shape=shape.integers(), dtype=helper.np_dtype_to_tensor_dtype(dtype))
    return emit(f"{op}Like", filled(shape, 0, dtype))


@translates("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
def uniform(node: TensorFlowNode, shape: TranslatedTensor, *seeds: TranslatedTensor) -> TranslatedTensor:
    """A draw may round up to 1, which would spoil a dropout mask."""
    dtype = node.dtype("dtype", FLOAT32)
    below_one = float(np.nextafter(np.ones((), dtype), np.zeros((), dtype)))
    return emit("Min", _drawn("RandomUniform", shape, dtype), below_one)


@translates("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")
def normal(node: TensorFlowNode, shape: TranslatedTensor, *seeds: TranslatedTensor) -> TranslatedTensor:
    return _drawn("RandomNormal", shape, node.dtype("dtype", FLOAT32))


@translates("TruncatedNormal", "StatelessTruncatedNormal", "StatelessTruncatedNormalV2")
def truncated_normal(node: TensorFlowNode, shape: TranslatedTensor, *seeds: TranslatedTensor) -> TranslatedTensor:
    """The first of four draws that lies within two deviations. All miss for four elements in a million."""
    result = emit("Clip", normal(node, shape), -2, 2)
    for _ in range(3):
        draw = normal(node, shape)
        result = emit("Where", emit("Less", emit("Abs", draw), 2), draw, result)
    return result


@translates("StatelessRandomGetKeyCounter")
def key_and_counter(node: TensorFlowNode, seed: TranslatedTensor) -> list[TranslatedTensor]:
    return [constant([0], np.uint64), constant([0, 0], np.uint64)]


@translates("RandomUniformInt")
def uniform_integers(
    node: TensorFlowNode, shape: TranslatedTensor, low: TranslatedTensor, high: TranslatedTensor
) -> TranslatedTensor:
    offsets = mul(_drawn("RandomUniform", shape, _FLOAT64), cast(sub(high, low), _FLOAT64))
    return add(cast(offsets, low.dtype), low)


@translates("Multinomial")
def multinomial(node: TensorFlowNode, logits: TranslatedTensor, count: TranslatedTensor) -> TranslatedTensor:
    drawn = emit("Multinomial", logits, sample_size=count.integer())
    drawn.dims = (logits.dims[0] if logits.dims else None, count.integer())
    return cast(drawn, node.dtype("output_dtype", INT64))
