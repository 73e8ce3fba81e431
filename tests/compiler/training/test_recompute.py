"""Recomputation changes no result, and trades time for memory as the textbook says."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npulab
from tests.support.eager import Holding, assert_trains_alike
from tests.support.language import config_file, random_model, saved, tokens
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights, rows_of

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "dtype": "bfloat16"}


def recomputed(run):
    return rows_of(run, kind="kernel", phase="recompute")


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("gpt2", {"attn_pdrop": 0.3, "resid_pdrop": 0.2, "embd_pdrop": 0.1}, {"micro_batch": 2}),
        pytest.param("qwen2_moe", {}, {}, marks=pytest.mark.slow),
    ],
)
def test_a_language_model_ends_with_the_same_weights_whatever_is_recomputed(family, settings, options, tmp_path):
    folder, batch = saved(random_model(family, **settings), tmp_path), {"input_ids": tokens(4, 7)}
    plain = npulab.train(folder, batch, steps=2, lr=0.1, effort=0, **options)
    for what, layers in (("full", {0, 1}), (1, {0}), ("selective", {0, 1})):
        run = npulab.train(folder, batch, steps=2, lr=0.1, effort=0, recompute=what, jitter=1, **options)
        assert_same_weights(run.weights, plain.weights)
        assert ({row["layer"] for row in recomputed(run)}, run.summary["violations"]) == (layers, [])
    assert {row["op"] for row in recomputed(run)} == {"Attention"}


def test_a_layer_waits_for_its_gradient_and_costs_at_most_its_forward_pass(tmp_path):
    config = config_file(tmp_path, **WIDE, num_hidden_layers=3)
    plain, full = (npulab.train(config, seq=2048, timing_only=True, recompute=what) for what in ("none", "full"))
    for layer in (0, 1):
        arrived = max(row["end_ns"] for row in rows_of(full, phase="backward", layer=layer + 1, op="AttentionGrad"))
        assert min(row["start_ns"] for row in recomputed(full) if row["layer"] == layer) > arrived
    longer = full.summary["step_ns"][0] / plain.summary["step_ns"][0]
    assert 1.1 < longer < 4 / 3
    assert full.summary["throughput"]["mfu"] == pytest.approx(plain.summary["throughput"]["mfu"] / longer)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_recomputed_layer_keeps_only_its_share_of_its_input(tp, tmp_path):
    def activations(layers):
        config = config_file(tmp_path, **WIDE, num_hidden_layers=layers)
        options = {"seq": 4096, "global_batch": 2, "micro_batch": 1, "streams": "single", "recompute": "full"}
        return npulab.train(config, estimate=True, tp=tp, sp=tp > 1, **options).memory_by_use["activations"]

    assert (activations(6) - activations(2)) / 4 == pytest.approx(2 * 4096 * 1024 / tp, rel=0.05)


def test_a_number_counts_the_layers_of_each_stage(tmp_path):
    run = npulab.train(config_file(tmp_path, num_hidden_layers=4), seq=8, pp=2, recompute=1, timing_only=True, effort=0)
    assert [{row["layer"] for row in rows_of(run, rank, phase="recompute")} for rank in (0, 1)] == [{0}, {2}]


def test_a_model_without_layers_is_cut_into_segments():
    weights, batch = mlp_weights(9), batch_of()
    run = npulab.train(mlp(9), batch, lr=0.1, recompute="full", jitter=1)
    assert_same_weights(run.weights, descend(weights, batch, 0.1)[0])
    tanhs = {node for row in recomputed(run) for node in row["nodes"] if "tanh" in node}
    assert 4 <= len(tanhs) <= 6


def test_attention_that_is_spelled_out_makes_its_scores_again():
    model = onnx_model(
        """g (float[2,5,4] x) => (float[2,5,4] y) {
            q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  [scores] s = MatMul(q, k)  [odd] t = Sin(s)
            [weights] p = Softmax(t)  y = MatMul(p, q) }""",
        w=floats(4, 4),
    )
    batch = {"x": floats(2, 5, 4), "target": floats(2, 5, 4, seed=1)}
    plain, run = (npulab.train(model, batch, recompute=what) for what in ("none", "selective"))
    assert_same_weights(run.weights, plain.weights)
    assert {node for row in recomputed(run) for node in row["nodes"]} == {"scores", "odd", "weights"}


def block():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))


@pytest.mark.slow
def test_a_batch_norms_statistics_move_once():
    batch = {"input": torch.randn(8, 4), "target": torch.randn(8, 4)}
    run = assert_trains_alike(nn.Sequential(block(), block()), batch, recompute="full")
    assert any("Tanh" in node for row in recomputed(run) for node in row["nodes"])


@pytest.mark.slow
def test_a_modules_dropout_keeps_the_units_that_it_kept():
    layers = (nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4)) for _ in range(2))
    module, batch = nn.Sequential(*layers), {"input": torch.randn(8, 4), "target": torch.randn(8, 4)}
    plain, run = (npulab.train(module, batch, steps=2, lr=0.1, recompute=what) for what in ("none", "full"))
    assert_same_weights(run.weights, plain.weights)
    assert any("DropoutDoMask" in row["op"] for row in recomputed(run))


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_pytorchs_checkpoint_is_honoured_without_a_flag(reentrant):
    def forward(module, x):
        return module.last(checkpoint(module.wrapped, module.first(x).tanh(), use_reentrant=reentrant))

    wrapped = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    module = Holding(forward, first=nn.Linear(4, 4), wrapped=wrapped, last=nn.Linear(4, 4))
    run = assert_trains_alike(module, {"x": torch.randn(8, 4), "target": torch.randn(8, 4)})
    assert {row["module"] for row in recomputed(run)} == {"wrapped.0"}  # with its tanh; the last result is kept


@pytest.mark.slow
def test_the_gradient_checkpointing_of_transformers_keeps_attention_fused():
    module, ids = random_model("llama", use_cache=False).train(), torch.as_tensor(tokens(2, 7))
    module.gradient_checkpointing_enable()
    run = assert_trains_alike(module, {"input_ids": ids, "target": ids}, loss="cross-entropy")
    assert [row["layer"] for row in recomputed(run) if row["op"] == "Attention"] == [1, 0]


@pytest.mark.parametrize(
    ("what", "message"),
    [(2, "counts layers.*--recompute full"), ("selective", "the model has none"), (-1, "none, selective, full")],
)
def test_what_cannot_be_recomputed_is_refused(what, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.train(mlp(), batch_of(), recompute=what)
