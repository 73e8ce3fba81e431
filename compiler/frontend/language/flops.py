"""The arithmetic that a decoder's tokens need, as model FLOP utilisation counts it: that of its products alone."""

import numpy as np

from npulab.compiler.frontend.language.config import DecoderConfig


def forward_flops(config: DecoderConfig, tokens: int, predictions: int) -> int:
    """The FLOPs for one sequence of `tokens`, of which `predictions` go through the head."""
    per_key = 2 * config.num_attention_heads * config.depth
    multiply_adds = predictions * config.vocab_size * config.hidden_size
    for layer in range(config.num_hidden_layers):
        keys = int(np.minimum(np.arange(1, tokens + 1), config.window(layer) or tokens).sum())
        multiply_adds += tokens * _active_weights(config, layer) + keys * per_key
    return 2 * multiply_adds


def _active_weights(config: DecoderConfig, layer: int) -> int:
    """The entries of a layer's matrices that one token meets."""
    attention = 2 * (config.num_attention_heads + config.key_heads) * config.depth
    if not config.has_experts(layer):
        return config.hidden_size * (attention + (3 if config.family.names.gate else 2) * config.mlp_width)
    width = config.num_experts_per_tok * config.expert_width + config.shared_expert_intermediate_size
    return config.hidden_size * (attention + config.num_experts + 3 * width)
