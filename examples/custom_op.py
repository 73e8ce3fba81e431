"""Adds an op, and trains through it. For an ONNX model that uses it, pass this file to the command line's --ops."""

import numpy as np

import npulab
from npulab import ops


class Snake(ops.CustomOp):
    """x + sin(frequency * x)^2 / frequency."""

    domain = "com.example"
    op_class = ops.OpClass.ELEMENTWISE

    frequency: float = 1.0

    def infer(self, x):
        if self.frequency <= 0:
            raise ops.ShapeError(f"its frequency must be positive, got {self.frequency}")
        return x

    def compute(self, x):
        return x + np.sin(self.frequency * x) ** 2 / self.frequency

    def gradient(self, node, grad):
        (x,) = node.inputs
        return ops.Mul(grad, ops.Add(1, ops.Sin(ops.Mul(x, 2 * self.frequency))))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = ops.Input("x", (32, 8))
    weight = ops.Constant(rng.normal(0, 0.3, (8, 4)), "f32", name="weight")
    graph = ops.graph([x], Snake(ops.MatMul(x, weight), frequency=2.0, name="y"))
    batch = rng.random((32, 8), np.float32)
    trained = npulab.train(graph, {"x": batch, "target": batch[:, :4]}, lr=0.1, steps=4)
    print("loss", *(f"{loss:.4f}" for loss in trained.summary["loss"]))
