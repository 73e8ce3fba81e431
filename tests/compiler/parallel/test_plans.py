"""`--shard` cuts the layers of any model, which then trains as it does whole."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import npulab
from tests.support.training import assert_same_weights, batch_of, descend, forward, mlp, mlp_weights, rows_of


class Block(nn.Module):
    """A transformer's layer with its norms last, as BERT has them, and one matrix for q, k and v."""

    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.out = nn.Embedding(12, 16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.first, self.second = nn.LayerNorm(16), nn.LayerNorm(16)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = (each.unflatten(2, (4, 4)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = self.first(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.second(x + self.down(nn.functional.gelu(self.up(x))))


MEGATRON = {"qkv": "column", "out": "row", "up": "column", "down": "row", "embed": "row"}


def exchanges(run):
    return Counter(row["exchange"] for row in rows_of(run, kind="collective"))


def trained_by_torch(module, x, target):
    twin = copy.deepcopy(module)
    nn.functional.mse_loss(twin(torch.as_tensor(x)), torch.as_tensor(target)).backward()
    torch.optim.SGD(twin.parameters(), 0.5).step()
    return {name: tensor.numpy() for name, tensor in twin.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize("sp", [False, True])
def test_a_module_with_megatrons_plan_trains_as_in_pytorch_with_the_fewest_exchanges(sp):
    torch.manual_seed(0)
    rng, module = np.random.default_rng(0), Block()
    batch = {"ids": rng.integers(0, 12, (3, 6)), "target": rng.random((3, 6, 16), np.float32)}
    run = npulab.train(module, batch, lr=0.5, tp=2, sp=sp, shard=MEGATRON, jitter=1)
    assert_same_weights(run.weights, trained_by_torch(module, *batch.values()))
    # With `sp`, the loss has one all-reduce, and the gradients of the norms and of the rows' biases another.
    assert exchanges(run) == ({"all_gather": 7, "reduce_scatter": 5, "all_reduce": 2} if sp else {"all_reduce": 5})
    assert run.summary["violations"] == []


@pytest.mark.slow
def test_convolutions_are_cut_by_their_channels():
    torch.manual_seed(0)
    rng, module = np.random.default_rng(0), nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))
    batch = {"input": rng.random((2, 3, 6, 6), np.float32), "target": rng.random((2, 2, 2, 2), np.float32)}
    run = npulab.train(module, batch, lr=0.5, tp=2, shard=["0=column", "2=row"])
    assert_same_weights(run.weights, trained_by_torch(module, *batch.values()))
    assert exchanges(run) == {"all_reduce": 1}


@pytest.mark.parametrize("sp", [False, True])
@pytest.mark.parametrize("styles", ["column row -", "row row column", "column column -", "- row -"])
def test_any_plan_gives_the_weights_of_gradient_descent(styles, sp):
    shard = {f"w{layer}": style for layer, style in enumerate(styles.split()) if style != "-"}
    run = npulab.train(mlp(3), batch_of(), lr=0.1, tp=2, ranks=4, sp=sp, shard=shard, jitter=1)
    assert_same_weights(run.weights, descend(mlp_weights(3), batch_of(), 0.1)[0])
    assert run.summary["violations"] == []


@pytest.mark.parametrize(("precision", "dtype", "error"), [("keep", "f32", 1e-6), ("bf16", "bf16", 0.02)])
def test_a_run_gives_whole_outputs_on_every_rank_and_exchanges_in_its_precision(precision, dtype, error):
    x = batch_of()["x"]
    run = npulab.run(mlp(), {"x": x}, tp=2, shard=["w0=column", "w1=row"], precision=precision)
    for outputs in run.rank_outputs:
        np.testing.assert_allclose(outputs["h2"], forward(mlp_weights(), x)[-1], atol=error)
    assert [(row["exchange"], row["dtype"]) for row in rows_of(run, kind="collective")] == [("all_reduce", dtype)]


@pytest.mark.slow
def test_a_module_runs_with_megatrons_plan():
    module, ids = Block().eval(), torch.arange(12).reshape(2, 6)
    run = npulab.run(module, {"ids": ids}, tp=2, shard=MEGATRON)
    np.testing.assert_allclose(*run.outputs.values(), module(ids).detach(), atol=1e-5)
    assert exchanges(run) == {"all_reduce": 3}


def test_compiled_and_hand_written_models_refuse_to_be_split():
    with pytest.raises(npulab.InputError, match="already compiled; to change its mesh"):
        npulab.run(npulab.compile(mlp(), input_shapes="x:8,8"), tp=2)
    with pytest.raises(npulab.InputError, match="cannot go with a model for each rank"):
        npulab.run([mlp(), mlp()], tp=2)
    x = npulab.ops.Input("x", (2, 2))
    with pytest.raises(npulab.InputError, match="cannot go with one that exchanges data"):
        npulab.run(npulab.ops.graph([x], npulab.ops.AllReduce(x, groups=[[0, 1]])), tp=2)


def test_a_bias_follows_a_column_layer_and_stays_whole_after_a_row_layer():
    runtime = npulab.Runtime(ranks=2)
    npulab.train(mlp(), batch_of(), tp=2, shard=["w0=column", "w1=row"], runtime=runtime)
    held = {name: runtime.variables(1)[name].shape for name in mlp_weights()}
    assert held == {"w0": (8, 4), "b0": (4,), "w1": (4, 8), "b1": (8,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, "--tp 2 needs a plan for this model; give --shard .* 'w0', 'w1'"),
        ({"tp": 2, "shard": "fc*=row"}, r"--shard fc\*=row matches no weight .* 'w0', 'w1'"),
        ({"tp": 2, "shard": "w0=diagonal"}, "must be one of column, row"),
        ({"tp": 2, "shard": "w0"}, "takes PATTERN=column or PATTERN=row"),
        ({"tp": 3, "shard": "w0=row"}, "--tp 3 does not divide the 8 input features of 'w0'; try --tp 2 or 4"),
        ({"shard": "w0=row"}, "give --tp N too"),
        ({"tp": 2, "shard": "w0=row", "data_parallel": [[0], [1]]}, "cannot go with data_parallel="),
    ],
)
def test_a_plan_that_cannot_work_says_what_to_give(options, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.train(mlp(), batch_of(), **options)
