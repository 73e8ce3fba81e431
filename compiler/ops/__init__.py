"""The operator set: ONNX's, at its newest opset, and the device's own. Defining an op registers it."""

from npulab.compiler.ops import (
    activations,
    arithmetic,
    collectives,
    convolution,
    fallback,
    indexing,
    logic,
    matmul,
    movement,
    normalization,
    pooling,
    random,
    reduction,
    storage,
    training,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "collectives",
    "convolution",
    "fallback",
    "indexing",
    "logic",
    "matmul",
    "movement",
    "normalization",
    "pooling",
    "random",
    "reduction",
    "storage",
    "training",
    "views",
]
