"""A language model trains as it does in transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import npulab
from tests.support.devices import device_with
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

BATCHES = [{"input_ids": tokens(4, 7, seed=step) % 12} for step in range(3)]
"""So few tokens that Llama's padding token is among them."""


@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_end_with_the_losses_and_weights_of_transformers(family, tmp_path):
    model = random_model(family)
    run = npulab.train(saved(model, tmp_path / "before"), batches=BATCHES, optimizer="momentum", lr=0.05, jitter=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    assert_trained_alike(run, *trained_by_transformers(model, BATCHES, optimizer, tmp_path / "after"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2"])
def test_ranks_micro_batches_labels_and_clipping_give_the_whole_batchs_weights(family, tmp_path):
    kept = np.arange(7) < np.array([[7], [3], [5], [2]])
    batches = [
        each | {"attention_mask": kept, "labels": np.where(kept, each["input_ids"] + 1, -100)} for each in BATCHES
    ]
    model = random_model(family)
    folder = saved(model, tmp_path / "before")
    run = npulab.train(folder, batches=batches, ranks=2, micro_batch=1, clip_grad=0.5, lr=0.1, jitter=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert_trained_alike(run, *trained_by_transformers(model, batches, optimizer, tmp_path / "after", clip=0.5))


def test_a_frozen_name_is_the_checkpoints_for_tied_weights_and_experts_too(tmp_path):
    before = load_file(saved(random_model("mixtral", tie_word_embeddings=True), tmp_path) / "model.safetensors")
    after = npulab.train(tmp_path, BATCHES[0], freeze=["lm_head.weight", "*.1.*.experts.*"]).weights
    same = {name for name in before if np.array_equal(before[name], after[name])}
    assert same == {name for name in before if "embed_tokens" in name or ".1.block_sparse_moe.experts" in name}
    with pytest.raises(npulab.InputError, match="a layer's experts are frozen together"):
        npulab.train(tmp_path, BATCHES[0], freeze="*.experts.0.*")


def test_a_made_up_batch_is_its_own_labels(tmp_path):
    saved(random_model("llama"), tmp_path)
    assert npulab.train(tmp_path, seq=4).summary["made_up"]["inputs"] == ["input_ids"]
    with pytest.raises(npulab.InputError, match="nothing to learn"):
        npulab.train(tmp_path, seq=1)


def test_a_configs_dropout_acts_in_training_alone(tmp_path):
    rates = {"attn_pdrop": 0.3, "resid_pdrop": 0.2, "embd_pdrop": 0.1}
    model, inputs = random_model("gpt2", **rates), {"input_ids": tokens(64, 16)}
    ours = npulab.train(saved(model, tmp_path), inputs, lr=0, steps=8).summary["loss"]
    given = {name: torch.as_tensor(inputs["input_ids"]) for name in ("input_ids", "labels")}
    with torch.no_grad():
        theirs = [model.train()(**given).loss.item() for _ in range(32)]
    assert len(set(ours)) == 8
    assert abs(np.mean(ours) - np.mean(theirs)) < 1.5 * np.std(theirs)
    assert not rows_of(npulab.run(tmp_path, inputs), op="Dropout")


def test_a_bfloat16_checkpoint_learns_by_steps_that_only_its_masters_can_hold(tmp_path):
    saved(random_model("llama").to(torch.bfloat16), tmp_path)
    half, wide = (
        npulab.train(tmp_path, BATCHES[0], steps=20, lr=3e-4, precision=precision).summary["loss"]
        for precision in ("keep", "fp32")
    )
    assert half[0] - half[-1] == pytest.approx(wide[0] - wide[-1], rel=0.25)


def test_activations_grow_with_the_sequence_and_not_with_its_square(shared, tmp_path):
    settings = json.loads(shared("llm/configs/llama3-8b.json").read_text(encoding="utf-8")) | {"num_hidden_layers": 2}
    config = config_file(tmp_path, **settings)
    short, long = (npulab.train(config, seq=seq, estimate=True).memory["activations"] for seq in (4096, 32_768))
    assert 2 < long / short <= 8.5


WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "dtype": "bfloat16"}
PARAMETERS = 2 * (1024 * (2 * 1024 + 2 * 256 + 3 * 4096) + 2 * 1024) + 2 * 97 * 1024 + 1024


def test_its_summary_has_tokens_a_second_and_the_textbooks_bytes_for_a_parameter(tmp_path):
    options = {"seq": 256, "global_batch": 8, "ranks": 2, "micro_batch": 2, "optimizer": "adamw", "timing_only": True}
    summary = npulab.train(config_file(tmp_path, **WIDE), **options).summary
    found = [summary["memory_by_use"][use] / PARAMETERS for use in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx([2, 4, 12], rel=0.01)
    rate = summary["throughput"]["tokens_per_s_per_device"]
    assert rate == pytest.approx(4 * 256 * 1e9 / summary["step_ns"][0])
    assert summary["throughput"]["mfu"] == pytest.approx(6 * PARAMETERS * rate / 354e12, rel=0.03)


def test_an_estimate_says_what_would_fit_and_that_does(cli, tmp_path):
    config, options = config_file(tmp_path, **WIDE), {"seq": 2048, "global_batch": 12, "optimizer": "adamw"}
    options["device"] = device_with(hbm_bytes=1 << 30)
    found = npulab.train(config, estimate=True, **options)
    flags = dict(remedy.flag.removeprefix("--").replace("-", "_").split() for remedy in found.remedies)
    assert (found.fits, list(flags)) == (False, ["micro_batch", "tp", "cp", "seq"])
    for name, value in flags.items():
        assert npulab.train(config, timing_only=True, **options | {name: int(value)}).summary["violations"] == []
    assert not npulab.train(config, estimate=True, **options | {"seq": 2 * int(flags["seq"])})
    with pytest.raises(npulab.InputError, match=f"too much(.|\n)*it fits with --micro-batch {flags['micro_batch']}"):
        npulab.train(config, timing_only=True, **options)
    done = cli("train", config, "--seq", 64, "--estimate")
    assert (done.status, "fits 910B2" in done.out, "gradients" in done.out) == (0, True, True)


def test_micro_batches_are_suggested_for_a_batch_that_is_given_too(tmp_path):
    config, batch = config_file(tmp_path, **WIDE, num_hidden_layers=1), {"input_ids": tokens(4, 8192)}
    found = npulab.train(config, batch, estimate=True, device=device_with(hbm_bytes=1 << 30))
    assert [remedy.flag.split()[0] for remedy in found.remedies] == ["--micro-batch", "--tp", "--cp"]


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {}, "give --seq N"),
        ({}, {"seq": 4, "global_batch": 5, "ranks": 2}, "try --global-batch 4 or 6"),
        ({}, {"global_batch": 4}, "needs their length too"),
        ({}, {"seq": 4, "loss": "mse"}, "cannot be mse"),
        ({}, {"inputs": BATCHES[0], "seq": 4}, "the given input_ids differ"),
        ({}, {"inputs": BATCHES[0] | {"target": 0}}, "no input 'target'; its inputs are .*'labels'"),
        ({}, {"inputs": BATCHES[0] | {"labels": [1]}}, "as integers of one shape"),
        ({}, {"batches": BATCHES[0]}, r"it has input_ids as int64 \[7\]\n.*axis of steps"),
        ({"model_type": "mixtral", "output_router_logits": True}, {"seq": 4}, "output_router_logits"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, {"seq": 4}, "router_jitter_noise"),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, settings, arguments, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.train(config_file(tmp_path, **settings), timing_only=True, **arguments)
