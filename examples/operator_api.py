"""Builds a two-layer perceptron from operators, runs it, and trains it."""

import numpy as np

import npulab
from npulab import ops

rng = np.random.default_rng(0)


def dense(x, width, name):
    """Constants that have a name are the model's weights."""
    weight = ops.Constant(rng.normal(0, 0.3, (x.type.shape[-1], width)), "f32", name=f"{name}.weight")
    bias = ops.Constant(np.zeros(width), "f32", name=f"{name}.bias")
    return ops.Gemm(x, weight, bias, name=name)


x = ops.Input("x", (32, 8))
hidden = ops.Relu(dense(x, 16, "up"), name="hidden")
graph = ops.graph([x], {"y": dense(hidden, 4, "down")}, name="perceptron")
print(graph)

batch = rng.random((32, 8), np.float32)
print("output", npulab.run(graph, {"x": batch}).outputs["y"].shape)
trained = npulab.train(graph, {"x": batch, "target": batch[:, :4]}, lr=0.1, steps=4)
print("loss", *(f"{loss:.4f}" for loss in trained.summary["loss"]))
