"""Whatever a model does between its layers, and whichever of them a plan cuts, it trains as it does whole."""

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Graph, Weight
from npulab.compiler.ops.activations import Tanh
from npulab.compiler.ops.arithmetic import add, mul, sub
from npulab.compiler.ops.matmul import Gemm, MatMul
from npulab.compiler.ops.movement import Concat, Slice, Split, Transpose
from npulab.compiler.ops.normalization import LayerNormalization
from npulab.compiler.ops.reduction import CumSum, ReduceMean, Softmax
from npulab.compiler.ops.storage import Constant, constant, named_input
from npulab.compiler.ops.views import reshape
from npulab.simulator.program.tensors import TensorType
from tests.support.training import assert_same_weights

WIDTH = 8
SHAPE = (2, WIDTH, WIDTH)


def random_model(rng):
    """A graph in which every value has `SHAPE`, and the names of its matrices."""
    values, matrices = [named_input("x", TensorType(np.dtype(np.float32), SHAPE))], []

    def parameter(name, *shape):
        return Constant(Weight.of(rng.normal(0, 0.4, shape), np.float32), f"{name}{len(values)}")()

    def matrix():
        if not matrices or rng.random() < 0.8:  # or else it is tied
            matrices.append(parameter("w", WIDTH, WIDTH))
        return matrices[-1]

    def axis():
        return int(rng.integers(3))

    layers = [
        lambda x, _: MatMul(transB=bool(rng.integers(2)))(x, matrix()),
        lambda x, _: Gemm()(x, matrix(), parameter("b", WIDTH)),
        lambda x, _: add(reshape(MatMul()(reshape(x, (-1, WIDTH)), matrix()), SHAPE), parameter("b", WIDTH)),
    ]
    others = [
        add,
        sub,
        mul,
        lambda x, y: Tanh()(MatMul()(x, y)),
        lambda x, _: Tanh()(x),
        lambda x, _: Softmax(axis())(x),
        lambda x, _: LayerNormalization()(x, parameter("g", WIDTH)),
        lambda x, _: Transpose((0, 2, 1))(x),
        lambda x, _: reshape(Transpose((0, 2, 1, 3))(reshape(x, (2, WIDTH, 2, 4))), SHAPE),
        lambda x, y: sub(y, ReduceMean((axis(),))(x)),
        lambda x, _: Concat(2)(*Split(2, (4, 4)).node(x).outputs[::-1]),
        lambda x, y: Slice((4,), (12,), (1,))(Concat(1)(x, y)),
        lambda x, _: CumSum()(Tanh()(x), constant(axis(), np.int64)),
    ]
    for number in range(rng.integers(3, 12)):
        kinds = others if number and rng.random() < 0.6 else layers
        values.append(kinds[rng.integers(len(kinds))](values[-1], values[rng.integers(len(values))]))
    return Graph((values[0],), {"y": Tanh()(values[-1])}), [each.op.name for each in matrices]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 200))])
def test_a_random_model_with_a_random_plan_trains_as_it_does_whole(seed):
    rng = np.random.default_rng(seed)
    graph, matrices = random_model(rng)
    shard = {name: str(rng.choice(["column", "row"])) for name in matrices if name == matrices[0] or rng.random() < 0.8}
    split = {"tp": int(rng.choice([2, 4])), "sp": bool(rng.integers(2)), "shard": shard, "jitter": seed}
    batch = {name: rng.normal(size=SHAPE).astype(np.float32) for name in ("x", "target")}
    whole, run = (npulab.train(graph, batch, lr=1, clip_grad=0.1, effort=0, **how) for how in ({}, split))
    np.testing.assert_allclose(run.summary["loss"], whole.summary["loss"], rtol=1e-5)
    for weights in run.rank_weights:
        assert_same_weights(weights, whole.weights, atol=1e-5)
    assert run.summary["violations"] == []
