"""The project's model: two towers that can run side by side."""

import numpy as np
import pytest

from npulab import ops

BATCH, WIDTH, LAYERS = 16, 64, 3


def tower(features, rng):
    name, hidden = features.name, features
    for layer in range(LAYERS):
        weight = ops.Constant(rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)), "f32", name=f"{name}/w{layer}")
        hidden = ops.Relu(ops.MatMul(hidden, weight, name=f"{name}/dense{layer}"), name=f"{name}/relu{layer}")
    return hidden


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    users, items = (ops.Input(name, (BATCH, WIDTH)) for name in ("user", "item"))
    scores = ops.MatMul(tower(users, rng), ops.Transpose(tower(items, rng), name="flip"), name="scores")
    return ops.graph([users, items], {"scores": scores}, name="two_towers")
