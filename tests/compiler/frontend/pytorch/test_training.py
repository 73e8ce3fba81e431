"""A module trains as it does in eager PyTorch. Each test joins several layers, since an export takes a second."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import npulab
from tests.support.eager import Holding, assert_holds_state, assert_trains_alike, descend, descend_in_parallel


def linear():
    return nn.Linear(4, 4)


def batch(rows=8):
    return {"x": torch.randn(rows, 4), "target": torch.randn(rows, 4)}


def chain(*between, **parts):
    """A linear layer before each of `between`, which gets the module and the layer's output."""

    def forward(module, x):
        for layer, how in zip(module.layers, between, strict=True):
            x = x + how(module, layer(x))
        return x

    return Holding(forward, layers=nn.ModuleList(linear() for _ in between), **parts)


class ClippedSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return -grad * (ctx.saved_tensors[0].abs() < 1)


def test_gradients_stop_and_bend_where_autograd_says():
    def unwatched(_, x):
        with torch.no_grad():
            return x.tanh()

    def hooked(_, x):
        x.register_hook(lambda grad: 3 * grad)
        return x

    def rebound(_, x):
        x = x.tanh()
        x.data = x.data.sign()
        return x

    module = chain(
        lambda _, x: x.detach(),
        lambda _, x: x.data,
        unwatched,
        lambda _, x: x + (x.round() - x).detach(),
        lambda _, x: ClippedSign.apply(x),
        hooked,
        rebound,
        lambda _, x: x.relu().max(1, keepdim=True).values + x.relu().clamp(0, 1),
    )
    module.layers[-1].weight.register_hook(lambda grad: grad * torch.eye(4))
    run = assert_trains_alike(module, batch(), lr=0.01, optimizer="adamw")
    assert {name.split(".")[1] for name in run.summary["trained"]} == set("34567")


def test_every_name_of_the_state_comes_back_and_only_parameters_learn():
    def forward(module, x):
        hidden = module.table((x[:, 0] > 0).long()) + module.fixed(x) + module.shift
        return module.head(hidden) * module.temperature * outside

    outside = nn.Parameter(torch.ones(4))
    module = Holding(forward, table=nn.Embedding(4, 4, padding_idx=1), head=linear(), fixed=linear(), unused=linear())
    module.head.weight, module.temperature = module.table.weight, nn.Parameter(torch.tensor(2.0))
    module.register_buffer("shift", torch.randn(4))
    module.register_buffer("scratch", torch.zeros(2), persistent=False)
    module.fixed.requires_grad_(False)
    npulab.train(module, batch())
    assert outside.grad is None
    run = assert_trains_alike(module, batch(), optimizer="adamw")
    assert run.summary["trained"] == ["head.bias", "table.weight", "temperature"]


def test_freezing_one_name_of_a_tied_weight_freezes_the_weight():
    module = chain(lambda _, x: x, lambda _, x: x)
    module.layers[1].weight = module.layers[0].weight
    assert npulab.train(module, batch(), freeze="layers.1.*").summary["trained"] == ["layers.0.bias"]


def test_each_norm_keeps_its_statistics_as_its_mode_says():
    norms = nn.ModuleList([nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4, momentum=None)])
    module = chain(*(lambda module, x, at=at: module.norms[at](x).tanh() for at in (0, 1, 2, 0)), norms=norms)
    assert_trains_alike(module, batch(4))


def test_what_the_forward_pass_writes_is_kept():
    def assigned(module, x):
        module.mean = 0.9 * module.mean + 0.1 * x.detach().mean(0)
        module.odd, module.even = module.even, module.odd
        return (x - module.mean) * module.odd

    def clamped(module, x):
        module.last.weight.data.clamp_(-0.2, 0.2)
        x[:, 0] = 0
        return module.last(x)

    buffers = {"mean": torch.zeros(4), "odd": torch.rand(4), "even": torch.rand(4)}
    assert_trains_alike(chain(assigned, clamped, last=linear(), **buffers), batch())


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_draws_anew_in_each_step_and_goes_back_through_the_units_that_it_kept(is_checkpointed):
    def forward(module, x):
        block = lambda ones: functional.dropout(ones, 0.5) * module.units  # noqa: E731
        return checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)

    module, inputs = Holding(forward, units=nn.Parameter(torch.ones(400))), {"x": torch.ones(400)}
    first, second = (
        npulab.train(module, inputs | {"target": torch.zeros(400)}, lr=25, steps=steps) for steps in (1, 2)
    )
    kept = first.weights["units"] == 0.5  # the output is 2, so the gradient is 2 * 2 * 2 / 400
    assert 150 < kept.sum() < 250
    assert (first.weights["units"][~kept] == 1).all()
    assert first.summary["loss"][0] == pytest.approx(4 * kept.mean())
    assert set(second.weights["units"].tolist()) == {1, 0.5, 0.25}


def test_convolutions_pools_and_attention_run_the_devices_own_kernels():
    def forward(module, x):
        tokens = module.features(x).flatten(2).transpose(1, 2)
        q, k, v = module.project(module.norm(tokens))[:, None].chunk(3, -1)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]

    features = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2), nn.Upsample(3, mode="bilinear")
    module = Holding(forward, features=nn.Sequential(*features), norm=nn.LayerNorm(4), project=nn.Linear(4, 12))
    inputs = {"x": torch.randn(2, 2, 6, 6), "target": torch.randint(4, (2, 9))}
    tasks = assert_trains_alike(module, inputs, loss="cross-entropy").tasks.to_pylist()
    nodes = {task["op"]: task["nodes"] for task in tasks}
    assert {"Attention", "MaxPoolGrad", "Resize", "ResizeGrad"} <= nodes.keys()
    assert (nodes["ConvFilterGrad"], nodes["LayerNormalizationGrad"]) == (
        ["features.0/Conv"],
        ["norm/LayerNormalization"],
    )


def test_buffers_gather_small_steps_in_a_narrow_precision():
    def averaged(module, x):
        module.mean.lerp_(x.detach().mean(0), 1e-5)
        return x

    module, inputs = chain(averaged, mean=torch.full((4,), 5.0)), batch()
    run = npulab.train(module, inputs, precision="fp16", lr=0, steps=3)
    descend(module, inputs, lr=0)
    np.testing.assert_allclose(5 - run.weights["mean"], 5 - module.mean.numpy(), rtol=0.02)


def test_a_model_that_shares_the_runtime_sees_a_trained_scalar_and_a_tied_weight():
    module = chain(lambda module, x: x * module.scale, lambda _, x: x, scale=nn.Parameter(torch.tensor(2.0)))
    module.layers[1].weight = module.layers[0].weight
    runtime, inputs = npulab.Runtime(), batch()
    npulab.train(module, inputs, steps=3, lr=0.1, runtime=runtime)
    with runtime.load(npulab.compile(module, inputs["x"], constants="runtime")) as loaded:
        found = npulab.run(loaded, {"x": inputs["x"]}).outputs["output"]
    descend(module, inputs)
    np.testing.assert_allclose(found, module(inputs["x"]).detach(), atol=1e-5)


def counting(module, x):
    module.calls += 1
    return x * module.calls


def warming(module, x):
    is_warm, module.phase = module.phase == "main", "main"
    return x if is_warm else x.detach()


def remembering(module, x):
    x = x if module.last is None else x + module.last[0]
    module.last = (x.detach(),)
    return x


def test_a_module_may_keep_a_record_run_a_frozen_lstm_and_be_compiled():
    def recording(module, x):
        module.seen, module.rows = x.detach(), len(x)
        return x

    module = chain(recording, seen=None, rows=0)
    frozen = Holding(lambda module, x: module.lstm(x[:2])[0].repeat(4, 1), lstm=nn.LSTM(4, 4).requires_grad_(False))
    whole = nn.Sequential(frozen, torch.compile(module, backend="eager"))
    assert_trains_alike(whole, {"input": torch.randn(8, 4), "target": torch.randn(8, 4)})


def sharing_memory():
    module = chain(lambda _, x: x, lambda _, x: x)
    module.layers[1].weight.data = module.layers[0].weight.data
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: chain(counting, calls=0), "changes the attribute 'calls'"),
        (lambda: chain(lambda _, x: x * random.random()), "Python's random numbers"),
        (lambda: chain(lambda _, x: x if x.sum() > 0 else -x), "cannot export Holding: .*data-dependent"),
        (lambda: chain(lambda _, x: x + x[x > 0].sum()), "size of what aten.index.Tensor gives depends on values"),
        (lambda: chain(remembering, last=None), "a tensor that the next call reads"),
        (lambda: chain(remembering, last=(torch.zeros(8, 4),)), "a tensor that the next call reads"),
        (lambda: chain(lambda module, x: x * module.rng.random(), rng=np.random.default_rng(0)), "attribute 'rng'"),
        (lambda: chain(lambda module, x: x + module.kept[0].add_(1), kept=[torch.zeros(4)]), "is mutated"),
        (lambda: chain(warming, phase=None), "changes the attribute 'phase'"),
        (sharing_memory, r"'layers\.0\.weight' and 'layers\.1\.weight' share memory"),
    ],
)
def test_what_a_trace_cannot_follow_is_refused_by_name(module, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.train(module(), batch(), steps=2)


def test_state_in_python_is_refused_where_a_later_call_may_go_on():
    with pytest.raises(npulab.InputError, match="changes the attribute 'calls'"):
        npulab.train(chain(counting, calls=0), batch(), runtime=npulab.Runtime())


class Masked(nn.Module):
    """Each input has as many rows as the batch, but `table` holds no batch, and `mask` would also fit whole.

    At first the output is zero, however the inputs are cut.
    """

    def __init__(self):
        super().__init__()
        self.layer, self.gain = linear(), nn.Parameter(torch.zeros(4))

    def forward(self, table, x, mask):
        return (self.layer(x) @ table.T).softmax(-1) @ table * mask[torch.arange(len(x))] * self.gain


def test_only_the_inputs_that_hold_the_batch_are_cut():
    assert_trains_alike(Masked(), batch() | {"table": torch.randn(8, 4), "mask": torch.rand(8, 1)}, ranks=2)


def test_a_batch_that_comes_after_the_sequence_is_cut_there():
    module = Holding(lambda module, x: module.layer(x).cumsum(0), layer=linear())
    assert_trains_alike(module, {"x": torch.randn(6, 2, 4), "target": torch.randn(6, 2, 4)}, ranks=2, lr=0.01)


class Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.01


def test_a_backward_pass_that_is_not_linear_is_averaged_as_by_distributed_data_parallel():
    def forward(module, x):
        return Penalised.apply(module.layer(x) + (module.left + module.right))

    left, right = (nn.Parameter(torch.randn(4)) for _ in range(2))  # one tensor is the gradient of both
    module, inputs = Holding(forward, layer=linear(), left=left, right=right), batch()
    weights = npulab.train(module, inputs, ranks=2, steps=3, lr=0.1).weights
    assert_holds_state(weights, descend_in_parallel(module, inputs, 2)[0])


def random_module(rng):
    """Blocks that may be frozen, shared, detached or normalised in either mode."""

    def running_mean(block, x):
        block.mean = 0.8 * block.mean + 0.2 * x.detach().mean(0)
        return block.layer(x - block.mean)

    def unwatched(block, x):
        with torch.no_grad():
            gate = block.layer(x).sigmoid()
        return x * gate + block.layer.bias

    kinds = [
        lambda: nn.Sequential(linear(), nn.Tanh()),
        lambda: nn.BatchNorm1d(4, momentum=rng.choice([0.1, 0.5]), affine=rng.random() < 0.8),
        lambda: nn.BatchNorm1d(4).eval(),
        lambda: nn.LayerNorm(4),
        lambda: Holding(lambda block, x: x + block.layer(x).detach(), layer=linear()),
        lambda: Holding(lambda block, x: block.layer(x.detach()) + x, layer=linear()),
        lambda: Holding(lambda block, x: x * block.scale, scale=nn.Parameter(torch.tensor(1.5))),
        lambda: Holding(running_mean, layer=linear(), mean=torch.randn(4)),
        lambda: Holding(unwatched, layer=linear()),
    ]
    blocks = [rng.choice(kinds)().requires_grad_(rng.random() < 0.75) for _ in range(5)]
    blocks.insert(rng.randrange(5), rng.choice([block for block in blocks if not list(block.buffers())] or [linear()]))
    module = nn.Sequential(*blocks, linear())
    first, second = rng.choices(
        [part for part in module[:-1].modules() if isinstance(part, nn.Linear)] or [linear()], k=2
    )
    second.weight = first.weight
    return module


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))])
def test_random_modules_end_with_the_state_of_eager_pytorch_and_of_distributed_data_parallel(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    module, inputs = random_module(rng), {"input": torch.randn(16, 4), "target": torch.randn(16, 4)}
    how = {"optimizer": rng.choice(["sgd", "momentum"]), "lr": 0.05, "steps": 3}
    shared = npulab.train(module, inputs, ranks=2, **how)
    assert shared.summary["violations"] == []
    for weights, expected in zip(shared.rank_weights, descend_in_parallel(module, inputs, 2, **how), strict=True):
        assert_holds_state(weights, expected)
    assert_trains_alike(module, inputs, **how)


def test_micro_batches_move_the_statistics_in_turn_as_accumulating_by_hand_does():
    module, inputs = chain(lambda module, x: module.norm(x).tanh(), norm=nn.BatchNorm1d(4)), batch(12)
    run = npulab.train(module, inputs, micro_batch=4, clip_grad=0.1, lr=0.5, steps=2)
    method = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(2):
        method.zero_grad()
        for x, target in zip(inputs["x"].chunk(3), inputs["target"].chunk(3), strict=True):
            (functional.mse_loss(module(x), target) / 3).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        method.step()
    assert_holds_state(run.weights, module)


def test_each_step_of_micro_batches_starts_from_the_buffers_of_the_first_rank():
    def summing(module, x):
        module.total += x.detach().sum(0)
        return module.layer(x)

    module, inputs = Holding(summing, layer=linear(), total=torch.zeros(4)), batch()
    second = npulab.train(module, inputs, ranks=2, micro_batch=2, steps=2, jitter=1).rank_weights[1]
    np.testing.assert_allclose(second["total"], inputs["x"].sum(0), atol=1e-5)


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)

    def forward(self, input_ids, labels):
        logits = self.head(self.table(input_ids).cumsum(1))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=7, use_cache=False, **sizes))


@pytest.mark.parametrize("make", [NextToken, pytest.param(tiny_llama, marks=pytest.mark.slow)])
def test_a_modules_own_mean_is_that_of_the_whole_batch_however_its_labels_fall(make):
    module, batches = make(), []
    for step in range(2):
        ids = torch.randint(7, (8, 6))
        lengths = torch.tensor([1, 0, 6, 2, 3, 6, 6, 5]).roll(step)  # the first micro-batch has no next token
        batches.append({"input_ids": ids, "labels": ids.masked_fill(torch.arange(6) >= lengths[:, None], -100)})
    run = npulab.train(module, batches=batches, loss="output", ranks=2, micro_batch=2, clip_grad=0.2, lr=0.5)
    method = torch.optim.SGD(module.parameters(), 0.5)
    for inputs, found in zip(batches, run.summary["loss"], strict=True):
        method.zero_grad()
        (loss := module(**inputs)[0]).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.2)
        method.step()
        assert found == pytest.approx(loss.item(), rel=1e-5)
    assert_holds_state(run.weights, module)
