"""Trains a two-layer perceptron with a layer on each of two ranks, and then the same one whole."""

import numpy as np

import npulab

rng = np.random.default_rng(0)
up, down = rng.normal(0, 0.3, (8, 16)), rng.normal(0, 0.3, (16, 4))
batch = {"x": rng.random((32, 8), np.float32), "target": rng.random((32, 4), np.float32)}

FIRST = f"""
x = Input(type=f32[32,8])
up = Constant(weight=f32[8,16]({up.tolist()}), name="up")
product = MatMul(x, up)
hidden = Relu(product)
"""
SECOND = f"""
down = Constant(weight=f32[16,4]({down.tolist()}), name="down")
y = MatMul(hidden, down)
return y
"""

# A stage with no outputs takes no loss. Its gradient comes back the way its activations went.
stages = [
    npulab.parse_graph(FIRST + "Send(hidden, source=0, target=1)"),
    npulab.parse_graph("hidden = Recv(source=0, target=1, shape=(32, 16))" + SECOND),
]
split = npulab.train(stages, batch, lr=0.1, steps=4)
whole = npulab.train(npulab.parse_graph(FIRST + SECOND), batch, lr=0.1, steps=4)
for name, run in (("split", split), ("whole", whole)):
    print(name, *(f"{loss:.4f}" for loss in run.summary["loss"]))
