"""Writes a small Llama with random weights, and batches in which each token is the one before it plus three.

python examples/language_model.py checkpoint
npulab train checkpoint --batches checkpoint/batches.npz --tp 2 --pp 4 --micro-batch 1 --optimizer adamw --out run
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCABULARY, WIDTH, INNER, HEADS, LAYERS = 128, 256, 512, 4, 4
STEPS, BATCH, LENGTH = 4, 8, 128
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
LAYER = {
    "input_layernorm": (WIDTH,),
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
SHAPES = {
    "model.embed_tokens": (VOCABULARY, WIDTH),
    **{f"model.layers.{layer}.{module}": shape for layer in range(LAYERS) for module, shape in LAYER.items()},
    "model.norm": (WIDTH,),
    "lm_head": (VOCABULARY, WIDTH),
}

rng = np.random.default_rng(0)
weights = {
    f"{module}.weight": (rng.normal(0, 0.02, shape) if len(shape) > 1 else np.ones(shape)).astype(np.float32)
    for module, shape in SHAPES.items()
}
first_tokens = rng.integers(VOCABULARY, size=(STEPS, BATCH, 1))

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding="utf-8")
save_file(weights, folder / "model.safetensors")
np.savez(folder / "batches.npz", input_ids=(first_tokens + 3 * np.arange(LENGTH)) % VOCABULARY)
