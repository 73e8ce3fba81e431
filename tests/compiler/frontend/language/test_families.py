"""Each family's checkpoint gives what transformers gives."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import npulab
from tests.support.language import FAMILIES, edit_json, greedy_tokens, logits_of, random_model, saved, tokens

IDS = tokens(3, 9)
LEFT_PADDED = np.arange(9) >= np.array([[0], [4], [8]])


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model = random_model(request.param)
    return model, saved(model, tmp_path_factory.mktemp(request.param))


def assert_same_logits(folder, model, inputs=None, **options):
    run = npulab.run(folder, inputs := inputs or {"input_ids": IDS}, **options)
    counts = inputs.get("attention_mask", np.ones_like(inputs["input_ids"])) > 0
    np.testing.assert_allclose(run.outputs["logits"][counts], logits_of(model, **inputs)[counts], atol=1e-4, rtol=0)
    assert (run.summary["violations"], run.summary["fallback"]) == ([], {})


def test_its_logits_are_those_of_transformers(family):
    model, folder = family
    assert_same_logits(folder, model, jitter=1)
    assert_same_logits(folder, model, {"input_ids": IDS, "attention_mask": LEFT_PADDED.astype(np.int64)})


def test_its_greedy_tokens_are_those_of_transformers_for_padded_prompts(family):
    model, folder = family
    inputs = {"input_ids": IDS, "attention_mask": LEFT_PADDED.astype(np.int64)}
    run = npulab.generate(folder, inputs, new_tokens=8, jitter=1)
    np.testing.assert_array_equal(run.outputs["tokens"], greedy_tokens(model, 8, **inputs))
    assert (run.summary["violations"], run.summary.get("unchecked")) == ([], None)


SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "yarn with its own magnitude": {"factor": 4.0, "attention_factor": 0.9, "beta_fast": 8, "truncate": False},
    "yarn with mscale": {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 2},
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_rope_scaling_gives_the_same_in_both_spellings(scaling, tmp_path):
    kind, factors = scaling.split()[0], SCALINGS[scaling]
    rope = {"rope_type": kind, "rope_theta": 500.0, **factors}
    model = random_model("llama", rope_parameters=rope, max_position_embeddings=256)
    inputs = {"input_ids": tokens(1, 40)}
    assert_same_logits(saved(model, tmp_path), model, inputs)
    older = {"rope_theta": 500.0, "rope_scaling": {"type": kind, **factors}, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", "rope_parameters", "dtype", **older)
    assert_same_logits(tmp_path, model, inputs)


@pytest.mark.parametrize("name", ["qwen2", "qwen2_moe", "gemma2"])
def test_without_layer_types_the_family_decides_which_layers_slide(name, tmp_path):
    model = random_model(name, num_hidden_layers=3)
    edit_json(saved(model, tmp_path) / "config.json", "layer_types")
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("name", FAMILIES)
def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(name, tmp_path):
    usual = "hidden_act hidden_activation activation_function rms_norm_eps layer_norm_epsilon rope_parameters"
    saved(random_model(name), tmp_path)
    edit_json(
        tmp_path / "config.json",
        *usual.split(),
        "attn_logit_softcapping",
        "norm_topk_prob",
        "use_sliding_window",
        "layer_types",
    )
    assert_same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"))


@pytest.mark.parametrize("how", [{"max_shard_size": "20KB"}, {"save_original_format": False}], ids=["sharded", "fused"])
def test_experts_are_found_however_they_were_saved(how, tmp_path):
    model = random_model("mixtral")
    assert_same_logits(saved(model, tmp_path, **how), model)


def test_a_checkpoint_that_was_saved_without_its_head_is_tied(tmp_path):
    model = random_model("gpt2")
    assert_same_logits(saved(model.transformer, tmp_path), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_checkpoint_keeps_its_dtype_unless_it_is_widened(dtype, tmp_path):
    saved(random_model("qwen3").to(dtype), tmp_path)
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_logits(tmp_path, wide, precision="fp32")
    kept, expected = npulab.run(tmp_path, {"input_ids": IDS}).outputs["logits"], logits_of(wide, input_ids=IDS)
    theirs = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path), input_ids=IDS)
    assert f"torch.{kept.dtype.name}" == str(dtype)
    assert np.abs(kept.astype(np.float32) - expected).mean() < 1.2 * np.abs(theirs - expected).mean()
