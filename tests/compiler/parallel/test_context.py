"""A model whose sequence is split over `cp` trains as the whole one does, and sends what the papers say."""

from collections import Counter

import numpy as np
import pytest
import torch

import npulab
from tests.support.language import (
    FAMILIES,
    assert_trained_alike,
    config_file,
    random_model,
    saved,
    tokens,
    trained_by_transformers,
)
from tests.support.training import rows_of

KINDS = ("ulysses", "ring")
IS_TOKEN = np.arange(16) < np.array([[16], [11], [3], [14]])
IS_TOKEN[0, 6] = False
BATCHES = [
    {"input_ids": ids, "attention_mask": IS_TOKEN.astype(int), "labels": np.where(IS_TOKEN, ids, -100)}
    for ids in (tokens(4, 16, seed=step) for step in range(2))
]
SPLITS = {
    "cp": {"cp": 4},
    "sp": {"cp": 2, "tp": 2, "sp": True},
    "dp": {"cp": 2, "ranks": 4, "micro_batch": 1, "zero": 2, "recompute": "selective"},
    "pp": {"cp": 2, "pp": 2, "micro_batch": 2, "schedule": "zero-bubble", "zero": 1},
    "all": {"cp": 2, "tp": 2, "sp": True, "pp": 2, "ranks": 16, "micro_batch": 1, "recompute": "full", "zero": 3},
}
QUICK = {("gemma2", "cp", "ring"), ("llama", "sp", "ulysses"), ("mixtral", "sp", "ring"), ("gpt2", "dp", "ulysses")}


@pytest.mark.parametrize(
    ("family", "split", "kind"),
    [
        pytest.param(family, split, kind, marks=[] if (family, split, kind) in QUICK else pytest.mark.slow)
        for family in FAMILIES
        for split in SPLITS
        for kind in KINDS
    ],
)
def test_a_split_model_trains_to_the_losses_and_weights_of_transformers(family, split, kind, tmp_path):
    model, options = random_model(family), {"lr": 0.1, "clip_grad": 0.5, "jitter": 1, "cp_kind": kind}
    run = npulab.train(saved(model, tmp_path / "a"), batches=BATCHES, **options, **SPLITS[split])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert_trained_alike(run, *trained_by_transformers(model, BATCHES, optimizer, tmp_path / "b", clip=0.5))


class Encoder(torch.nn.Module):
    """Attention as models spell it out, with a bias for each head. Around it are ops that mix the sequence."""

    def __init__(self):
        super().__init__()
        self.places = torch.nn.Parameter(torch.randn(1, 8, 8))
        self.qkv, self.out, self.head = torch.nn.Linear(8, 24), torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.register_buffer("slopes", torch.randn(1, 4, 8, 8))

    def forward(self, x, padding):
        x = x + self.places
        q, k, v = (each.reshape(-1, 8, 4, 2).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        weights = (q @ k.transpose(2, 3) + (self.slopes + padding[:, None, None])).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(-1, 8, 8))
        return x.cumsum(1) + self.head(x[:, 5])[:, None] + torch.cat([x[:, 4:], x[:, :4]], 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("split", [{}, {"tp": 2, "sp": True, "shard": {"qkv": "column", "out": "row"}}])
def test_any_model_with_attention_is_cut_and_gathers_its_sequence_where_it_must(kind, split):
    torch.manual_seed(0)
    model, padding = Encoder(), torch.zeros(3, 8)
    padding[1, 5:] = padding[2] = torch.finfo(torch.float32).min  # the last sample has no key at all
    batch = {"x": torch.randn(3, 8, 8), "padding": padding, "target": torch.randn(3, 8, 8)}
    run = npulab.train(model, batch, lr=0.1, cp=2, cp_kind=kind, jitter=1, **split)
    loss = torch.nn.functional.mse_loss(model(batch["x"], padding), batch["target"])
    loss.backward()
    assert run.summary["loss"] == pytest.approx([loss.item()], rel=1e-5)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(run.weights[name], (weight - 0.1 * weight.grad).detach(), atol=1e-5, err_msg=name)
    assert run.summary["violations"] == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_attention_drops_the_same_weights_on_the_way_back(kind, tmp_path):
    """One seed gives the same draws, so a small step must lower the loss by the gradient's squared norm."""
    model = random_model("llama", attention_dropout=0.4, num_hidden_layers=1)
    options = {"cp": 2, "cp_kind": kind, "tp": 2, "recompute": "selective", "lr": 1e-3}
    first = npulab.train(saved(model, tmp_path / "a"), BATCHES[0], **options)
    steps = [first.weights[name] - weight.numpy() for name, weight in model.state_dict().items()]
    model.load_state_dict({name: torch.tensor(weight) for name, weight in first.weights.items()})
    second = npulab.train(saved(model, tmp_path / "b"), BATCHES[0], **options)
    fall = first.summary["loss"][0] - second.summary["loss"][0]
    assert fall == pytest.approx(sum(np.square(step).sum() for step in steps) / 1e-3, rel=0.01)


def exchanges(run, **columns):
    return Counter((row["exchange"], row["elements"]) for row in rows_of(run, kind="collective", axis="cp", **columns))


def test_ulysses_exchanges_queries_keys_values_and_results_once_each_way(tmp_path):
    run = npulab.train(config_file(tmp_path), seq=16, global_batch=3, cp=2, timing_only=True)
    expected = {("all_to_all", 3 * 8 * 32): 2, ("all_to_all", 3 * 8 * 16): 2}
    assert exchanges(run, layer=1, phase="forward") == exchanges(run, layer=1, phase="backward") == expected


def test_a_ring_passes_keys_and_values_on_and_in_the_backward_pass_their_gradients_too(tmp_path):
    config = config_file(tmp_path, model_type="mixtral", num_local_experts=4, num_experts_per_tok=2)
    run = npulab.train(config, seq=16, global_batch=3, cp=4, cp_kind="ring", timing_only=True)
    block, hops = ("shift", 3 * 4 * 16), 3
    assert exchanges(run, layer=1, phase="forward") == {block: 2 * hops}
    assert exchanges(run, layer=1, phase="backward") == {block: 4 * hops}
    assert Counter(exchange for exchange, _ in exchanges(run).elements()) == {"shift": 12 * hops, "all_reduce": 2}


LONG = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}


def test_a_long_ring_does_its_share_of_the_attention_and_hides_its_transfers(tmp_path):
    config = config_file(tmp_path, **LONG, num_hidden_layers=1, dtype="bfloat16")
    whole, ring = (
        npulab.train(config, seq=1 << 17, timing_only=True, **how) for how in ({}, {"cp": 4, "cp_kind": "ring"})
    )

    def busy(run, **columns):
        return sum(row["end_ns"] - row["start_ns"] for row in rows_of(run, **columns))

    assert busy(ring, op_class="attention") == pytest.approx(busy(whole, op_class="attention") / 4, rel=0.05)
    kernels = [(row["start_ns"], row["end_ns"]) for row in rows_of(ring, kind="kernel")]
    shifts = [(row["start_ns"], row["end_ns"]) for row in rows_of(ring, exchange="shift")]
    hidden = sum(max(0, min(end, stop) - max(begin, start)) for begin, end in shifts for start, stop in kernels)
    assert hidden > 0.95 * busy(ring, exchange="shift")


@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_holds_its_share_of_the_activations(kind, tmp_path):
    config = config_file(tmp_path, **LONG, num_hidden_layers=4, dtype="bfloat16")
    whole, cut = (
        npulab.train(config, seq=1 << 17, estimate=True, effort=0, **how).memory_by_use["activations"]
        for how in ({}, {"cp": 4, "cp_kind": kind})
    )
    assert cut < 0.32 * whole


def test_a_window_leaves_a_ring_only_the_hops_to_its_neighbours(tmp_path):
    config = config_file(tmp_path, model_type="mistral", sliding_window=4, num_hidden_layers=1)
    run = npulab.train(config, seq=48, cp=6, cp_kind="ring", timing_only=True)
    assert sorted(row["name"][-5:] for row in rows_of(run, op="RingAttention")) == ["hop 0", "hop 1", "hop 5"]


def test_a_ring_is_as_slow_as_its_one_slow_link_although_like_ranks_are_simulated_once(tmp_path):
    config = config_file(tmp_path, **LONG, num_hidden_layers=1)

    def first_shift(*faults):
        run = npulab.train(config, seq=4096, cp=4, cp_kind="ring", timing_only=True, effort=0, faults=faults)
        row = rows_of(run, exchange="shift")[0]
        return row["end_ns"] - row["start_ns"]

    assert first_shift("slow-link:0-2:9") == first_shift() < first_shift("slow-link:2-3:9") / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cp": 3}, "--cp 3 does not divide the 4 heads of .*; try --cp 2 or 4, or --cp-kind ring"),
        ({"cp": 2, "tp": 4}, "--tp 4 × --cp 2 does not divide the 4 heads .*; try --cp-kind ring"),
        ({"cp": 4, "seq": 6}, "the 6 tokens .* into 4 equal chunks; try 4 or 8 tokens"),
        ({"cp": 4, "cp_kind": "ring"}, "into 8 equal chunks, two for each rank of the ring; try 8 or 16 tokens"),
        ({"cp": 2, "cp_kind": "ring", "tp": 4, "sp": True}, "the 6 tokens that --cp 2 leaves .* a multiple of 8"),
        ({"cp_kind": "ring"}, "give --cp N too"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_the_nearest_that_can(options, message, tmp_path):
    with pytest.raises(npulab.InputError, match=message):
        npulab.train(config_file(tmp_path), timing_only=True, **{"seq": 12} | options)


@pytest.mark.slow
def test_a_precision_mode_narrows_what_a_ring_sends_and_not_its_statistics():
    torch.manual_seed(0)
    model, batch = Encoder(), {"x": torch.randn(3, 8, 8), "padding": torch.zeros(3, 8), "target": torch.randn(3, 8, 8)}
    whole, ring = (npulab.train(model, batch, precision="bf16", **how) for how in ({}, {"cp": 2, "cp_kind": "ring"}))
    assert ring.summary["loss"] == pytest.approx(whole.summary["loss"], rel=0.01)
    assert {row["dtype"] for row in rows_of(ring, exchange="shift")} == {"bf16"}
    assert [name.split("[")[0] for name in rows_of(ring, op="MergeAttention")[0]["input_types"]] == ["bf16", "f32"] * 2


@pytest.mark.slow
def test_a_model_with_no_attention_or_with_a_learnt_bias_is_refused():
    model, batch = Encoder(), {"x": torch.randn(3, 8, 8), "padding": torch.zeros(3, 8), "target": torch.randn(3, 8, 8)}
    with pytest.raises(npulab.InputError, match="finds no attention in this model"):
        npulab.train(model.out, {"input": batch["x"], "target": batch["target"]}, cp=2)
    model.slopes = torch.nn.Parameter(model.slopes)
    with pytest.raises(npulab.InputError, match="learns a bias; --freeze"):
        npulab.train(model, batch, cp=2)
    assert npulab.train(model, batch, cp=2, freeze=["slopes"]).summary["violations"] == []
