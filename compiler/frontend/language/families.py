"""How each family of language models differs from Llama. The facts are those of the transformers library."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class ModuleNames:
    """What a family's checkpoints call the parts of the decoder. A part that it lacks has no name."""

    base: str = "model"
    embedding: str = "embed_tokens"
    learnt_positions: str = ""
    layers: str = "layers"
    final_norm: str = "norm"
    before_attention: str = "input_layernorm"
    attention: str = "self_attn"
    fused_qkv: str = ""
    attention_out: str = "o_proj"
    after_attention: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    mixture: str = "mlp"


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of keys that a config leaves out. A key of `OPTIONAL_KEYS` counts only where it has one."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """The settings that hold whatever a config says."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Llama's key for each that the family spells otherwise."""
    ignored: Collection[str] = ()
    """Those of Llama's keys that the family's configs may have, and that mean nothing there."""
    names: ModuleNames = ModuleNames()
    norm: Literal["rms", "gemma", "layer"] = "rms"
    normalizes_heads: bool = False
    """Whether each head's queries and keys go through a norm."""
    scales_embedding: bool = False
    inputs_first: bool = False
    """Whether a layer's matrix is stored as [inputs, outputs]."""
    gelu_is_tanh: bool = False
    slides: Callable[[int, int], bool] = lambda layer, max_window_layers: True
    """Whether a layer has the sliding window, where a config does not list its `layer_types`."""


OPTIONAL_KEYS = frozenset(
    """attention_bias qkv_bias mlp_bias sliding_window use_sliding_window layer_types query_pre_attn_scalar
    attn_logit_softcapping final_logit_softcapping num_experts norm_topk_prob shared_expert_intermediate_size
    moe_intermediate_size decoder_sparse_step mlp_only_layers scale_attn_weights scale_attn_by_inverse_layer_idx
    resid_pdrop embd_pdrop""".split()  # noqa: SIM905
)

_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_QWEN = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_MIXTURE = {"norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": None}
_GEMMA = Family(
    {
        "head_dim": 256,
        "num_key_value_heads": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
    norm="gemma",
    scales_embedding=True,
)

# fmt: off
FAMILIES = {
    "llama": Family({"attention_bias": False, "mlp_bias": False, "eos_token_id": 2}),
    "mistral": Family(_MISTRAL | {"sliding_window": 4096, "layer_types": None, "eos_token_id": 2}),
    "mixtral": Family(
        _MISTRAL | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "eos_token_id": 2}
        | {"num_experts": 8, "num_experts_per_tok": 2},
        fixed={"norm_topk_prob": True},
        spellings={"num_local_experts": "num_experts"},
        names=ModuleNames(mixture="block_sparse_moe", gate="w1", up="w3", down="w2"),
    ),
    "qwen2": Family(
        _QWEN | {"num_key_value_heads": 32, "layer_types": None},
        fixed={"qkv_bias": True},
        slides=lambda layer, max_window_layers: layer >= max_window_layers,
    ),
    "qwen3": Family(
        _QWEN | {"num_key_value_heads": 32, "layer_types": None, "head_dim": 128, "attention_bias": False},
        normalizes_heads=True,
        slides=lambda layer, max_window_layers: layer >= max_window_layers,
    ),
    "qwen2_moe": Family(
        _QWEN | _QWEN_MIXTURE | {"num_key_value_heads": 16, "layer_types": None, "qkv_bias": True}
        | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        | {"shared_expert_intermediate_size": 5632},
        slides=lambda layer, max_window_layers: layer % 2 == 0 and layer < max_window_layers,
    ),
    "qwen3_moe": Family(
        _QWEN | _QWEN_MIXTURE | {"num_key_value_heads": 4, "attention_bias": False}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        spellings={"num_local_experts": "num_experts"},
        normalizes_heads=True,
    ),
    "gemma": replace(_GEMMA, gelu_is_tanh=True),
    "gemma2": replace(
        _GEMMA,
        defaults={
            **_GEMMA.defaults, "num_key_value_heads": 4, "sliding_window": 4096, "layer_types": None,
            "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
        },
        spellings={"hidden_activation": "hidden_act"},
        ignored=["hidden_act"],
        names=ModuleNames(
            after_attention="post_attention_layernorm",
            before_mlp="pre_feedforward_layernorm", after_mlp="post_feedforward_layernorm",
        ),
        slides=lambda layer, max_window_layers: layer % 2 == 0,
    ),
    "gpt2": Family(
        {
            "hidden_act": "gelu_new", "max_position_embeddings": 1024, "rms_norm_eps": 1e-5, "intermediate_size": None,
            "tie_word_embeddings": True, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False,
            "attention_dropout": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1, "eos_token_id": 50_256,
        },
        fixed={"attention_bias": True, "mlp_bias": True, "num_key_value_heads": None, "head_dim": None},
        spellings={
            "n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads", "n_positions": "max_position_embeddings",
            "activation_function": "hidden_act", "layer_norm_epsilon": "rms_norm_eps",
            "attn_pdrop": "attention_dropout",
        },
        ignored=["intermediate_size", "hidden_act", "rms_norm_eps", "attention_dropout"],
        names=ModuleNames(
            base="transformer", embedding="wte", learnt_positions="wpe", layers="h", final_norm="ln_f",
            before_attention="ln_1", attention="attn", fused_qkv="c_attn", attention_out="c_proj",
            before_mlp="ln_2", gate="", up="c_fc", down="c_proj",
        ),
        norm="layer",
        inputs_first=True,
    ),
}
"""The families, by a config's `model_type`."""
# fmt: on
