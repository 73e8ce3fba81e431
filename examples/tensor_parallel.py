"""Trains a two-layer perceptron whose hidden units are split over two ranks, and then the same one whole."""

import numpy as np

import npulab

rng = np.random.default_rng(0)
up, down, bias = rng.normal(0, 0.3, (8, 16)), rng.normal(0, 0.3, (16, 4)), np.zeros(4)
batch = {"x": rng.random((32, 8), np.float32), "target": rng.random((32, 4), np.float32)}


def weight(name, values):
    return f"Constant(weight=f32{list(values.shape)}({values.tolist()}), name={name!r})"


def part(units, group):
    """Each rank in `group` has some of the hidden units, and so a term of the output."""
    return npulab.parse_graph(f"""
        x = Input(type=f32[32,8])
        up = {weight("up", up[:, units])}
        down = {weight("down", down[units])}
        bias = {weight("bias", bias)}
        product = MatMul(x, up)
        hidden = Relu(product)
        term = MatMul(hidden, down)
        total = AllReduce(term, groups=({group},))
        y = Add(total, bias)
        return y
    """)


halves = [part(slice(0, 8), (0, 1)), part(slice(8, 16), (0, 1))]
# Both ranks hold the whole bias, and each gets a part of its gradient.
split = npulab.train(halves, batch, replicas={"bias": [[0, 1]]}, lr=0.1, steps=4)
whole = npulab.train(part(slice(0, 16), (0,)), batch, lr=0.1, steps=4)
for name, run in (("split", split), ("whole", whole)):
    print(name, *(f"{loss:.4f}" for loss in run.summary["loss"]))
