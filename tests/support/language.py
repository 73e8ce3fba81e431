"""Small random language models, as transformers builds and saves them."""

import json

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "pad_token_id": 5},
    "mistral": SIZES | {"sliding_window": 4},
    "qwen2": SIZES | WINDOW | {"tie_word_embeddings": True},
    "qwen3": SIZES | WINDOW | {"head_dim": 12},
    "gemma": SIZES | {"head_dim": 12, "num_key_value_heads": 1},
    "gemma2": SIZES
    | {"head_dim": 12, "sliding_window": 3, "query_pre_attn_scalar": 7}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gpt2": {"vocab_size": 97, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
    | {"scale_attn_by_inverse_layer_idx": True, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "mixtral": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": SIZES | WINDOW | EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 40},
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [0]},
}
"""For each family, settings that use all that is particular to it."""


def random_model(family, **changes):
    """Its weights are large enough for every part to show in the logits, and no norm or bias is at its default."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **TOKENS | FAMILIES[family] | changes)
    # Only eager attention has Gemma 2's cap. The other gives zeros for a query that sees no key, as npulab does.
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager" if family == "gemma2" else "sdpa")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def saved(model, folder, **how):
    model.save_pretrained(folder, **how)
    return folder


def with_tokenizer(folder):
    """The tokenizer has the word `wN` for token N, and starts each text with token 1."""
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(SIZES["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer.enable_truncation(2)  # as some are saved
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def logits_of(model, **inputs):
    import torch

    with torch.no_grad():
        return model(**{name: torch.as_tensor(array) for name, array in inputs.items()}).logits.float().numpy()


def greedy_tokens(model, new_tokens, **inputs):
    import torch

    given = {name: torch.as_tensor(array) for name, array in inputs.items()}
    given.setdefault("attention_mask", torch.ones_like(given["input_ids"]))
    return model.generate(**given, max_new_tokens=new_tokens, do_sample=False)[:, given["input_ids"].shape[1] :].numpy()


def trained_by_transformers(model, batches, optimizer, folder, clip=None):
    """The losses, and the weights as a checkpoint names them."""
    import torch

    losses = []
    for batch in batches:
        given = {name: torch.as_tensor(array) for name, array in batch.items()}
        loss = model.train()(**{"labels": given["input_ids"], **given}).loss
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, load_file(saved(model, folder) / "model.safetensors")


def assert_trained_alike(run, losses, weights, tolerance=1e-5):
    np.testing.assert_allclose(run.summary["loss"], losses, rtol=1e-5)
    assert run.weights.keys() - {"lm_head.weight"} == weights.keys() - {"lm_head.weight"}
    for name, expected in weights.items():
        np.testing.assert_allclose(run.weights[name], expected, atol=tolerance, rtol=0, err_msg=name)
    assert run.summary["violations"] == []


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, SIZES["vocab_size"], shape)


def config_file(folder, **settings):
    """A config alone: a small Llama's, but for `settings`."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / "config.json"
    file.write_text(json.dumps({"model_type": "llama", **SIZES, **settings}), encoding="utf-8")
    return file


def edit_json(file, *dropped, **changes):
    content = json.loads(file.read_text(encoding="utf-8")) | changes
    file.write_text(json.dumps({key: content[key] for key in content if key not in dropped}), encoding="utf-8")
