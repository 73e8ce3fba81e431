"""Random ops. They draw from the run's seed, so their values are not TensorFlow's."""

import numpy as np
from onnx import helper

from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.protos import FLOAT32, INT64, NumpyType
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, constant, emit, filled, where

_FLOAT64 = np.dtype(np.float64)


def _drawn(op: str, shape: Tensor, dtype: NumpyType) -> Tensor:
    if shape.value is not None and shape.integers():
        return emit(op, shape=shape.integers(), dtype=helper.np_dtype_to_tensor_dtype(dtype))
    return emit(f"{op}Like", filled(shape, 0, dtype))


@translates("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
def uniform(node: NodeDef, shape: Tensor, *seeds: Tensor) -> Tensor:
    """Draw from [0, 1). The draws are capped, since one that rounds up to 1 would spoil a dropout mask."""
    dtype = node.dtype("dtype", FLOAT32)
    below_one = float(np.nextafter(np.ones((), dtype), np.zeros((), dtype)))
    return emit("Min", _drawn("RandomUniform", shape, dtype), below_one)


@translates("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")
def normal(node: NodeDef, shape: Tensor, *seeds: Tensor) -> Tensor:
    return _drawn("RandomNormal", shape, node.dtype("dtype", FLOAT32))


@translates("TruncatedNormal", "StatelessTruncatedNormal", "StatelessTruncatedNormalV2")
def truncated_normal(node: NodeDef, shape: Tensor, *seeds: Tensor) -> Tensor:
    """Take the first of four draws that lies within two deviations. All miss for four elements in a million."""
    result = emit("Clip", normal(node, shape), -2, 2)
    for _ in range(3):
        draw = normal(node, shape)
        result = where(abs(draw) < 2, draw, result)
    return result


@translates("StatelessRandomGetKeyCounter")
def key_and_counter(node: NodeDef, seed: Tensor) -> list[Tensor]:
    return [constant([0], np.uint64), constant([0, 0], np.uint64)]


@translates("RandomUniformInt")
def uniform_integers(node: NodeDef, shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    offsets = _drawn("RandomUniform", shape, _FLOAT64) * (high - low).cast(_FLOAT64)
    return offsets.cast(low.dtype) + low


@translates("Multinomial")
def multinomial(node: NodeDef, logits: Tensor, count: Tensor) -> Tensor:
    drawn = emit("Multinomial", logits, sample_size=count.integer())
    drawn.dims = (logits.dims[0] if logits.dims else None, count.integer())
    return drawn.cast(node.dtype("output_dtype", INT64))
