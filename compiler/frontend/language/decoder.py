"""The one decoder that every family is. Activations are [batch, tokens, features], so no head is ever transposed."""

from dataclasses import dataclass

import numpy as np

from npulab.compiler.frontend.language.checkpoint import EVERY_EXPERT
from npulab.compiler.frontend.language.config import DecoderConfig
from npulab.compiler.frontend.language.modules import Submodule
from npulab.compiler.graph import Value, Weight
from npulab.compiler.ops.activations import Gelu, Sigmoid, Swish, Tanh
from npulab.compiler.ops.arithmetic import Add, Mul
from npulab.compiler.ops.attention import Attention
from npulab.compiler.ops.experts import ExpertMatMul, MoeGating, MoePermute, MoeUnpermute
from npulab.compiler.ops.gated import GeGLU, SwiGLU
from npulab.compiler.ops.indexing import Embedding
from npulab.compiler.ops.matmul import Gemm, MatMul
from npulab.compiler.ops.movement import Slice, Split
from npulab.compiler.ops.normalization import GemmaRMSNorm, LayerNormalization, RMSNormalization
from npulab.compiler.ops.random import Dropout, RandomSeed
from npulab.compiler.ops.rotary import RotaryEmbedding
from npulab.compiler.ops.storage import Constant, KVCache
from npulab.compiler.ops.updates import AssignCache
from npulab.simulator.program.tensors import TensorType

HEAD = "lm_head"


@dataclass(frozen=True)
class CacheAccess:
    """Where a step of generation puts its tokens' keys and values, and how many it then attends to."""

    capacity: int
    positions: Value
    lengths: Value


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    vocabulary: int
    """How many tokens there are. The rest of the config's are padding."""
    root: Submodule
    base: Submodule
    """The module that holds all but the head."""
    angles: tuple[Value, Value] | None
    """The rotary embedding's cosines and sines: a row for each token or, with a `cache`, for each position."""
    mask: Value | None = None
    cache: CacheAccess | None = None
    is_training: bool = False

    def hidden_states(self, tokens: Value) -> Value:
        x = self._embed(tokens)
        for number in range(self.config.num_hidden_layers):
            x = self._layer(x, self.base / self.config.family.names.layers / number, number)
        return x

    def logits(self, x: Value) -> Value:
        config, head = self.config, self.root / HEAD
        x = self._norm(x, self.base / config.family.names.final_norm)
        weight = self._table() if config.tie_word_embeddings else head.parameter("weight", *self._table().shape)
        logits = head(MatMul(transB=True), x, weight)
        if cap := config.final_logit_softcapping:
            squashed = head(Tanh(), _times(logits, 1 / cap, head, "uncapped"), name="cap")
            logits = _times(squashed, cap, head, "capped")
        is_padded = self.vocabulary < config.vocab_size
        return head(Slice((0,), (self.vocabulary,), (-1,)), logits, name="unpadded") if is_padded else logits

    def _table(self) -> Value:
        config = self.config
        copy = f"{HEAD}.weight" if config.tie_word_embeddings else ""
        module = self.base / config.family.names.embedding
        return module.parameter("weight", config.vocab_size, config.hidden_size, copy=copy)

    def _embed(self, tokens: Value) -> Value:
        config, names = self.config, self.config.family.names
        module, pad = self.base / names.embedding, config.pad_token_id
        padding = None if pad is None or names.learnt_positions else pad + self.vocabulary * (pad < 0)
        vocabulary = self.vocabulary if self.vocabulary < config.vocab_size else None
        x = module(Embedding(padding=padding, vocabulary=vocabulary), self._table(), tokens)
        if config.family.scales_embedding:
            x = _times(x, config.hidden_size**0.5, module, "scaled")
        if names.learnt_positions:
            module = self.base / names.learnt_positions
            table = module.parameter("weight", config.max_position_embeddings, config.hidden_size)
            in_order = Constant(Weight.of([range(tokens.shape[1])], np.int64))
            positions = self.cache.positions if self.cache else module(in_order, name="positions")
            x = module(Add(), x, module(Embedding(), table, positions), name="add")
        return self._dropout(x, module, config.embd_pdrop)

    def _layer(self, x: Value, layer: Submodule, number: int) -> Value:
        names = self.config.family.names
        y = self._attention(self._norm(x, layer / names.before_attention), layer / names.attention, number)
        x = self._residual(x, y, layer, names.after_attention, "attended")
        y = self._norm(x, layer / names.before_mlp)
        if self.config.has_experts(number):
            y = self._mixture(y, layer / ("mlp" if layer.has("mlp.gate.weight") else names.mixture))
        else:
            y = self._mlp(y, layer / "mlp", self.config.mlp_width)
        return self._residual(x, y, layer, names.after_mlp, "output")

    def _residual(self, x: Value, y: Value, layer: Submodule, norm: str, name: str) -> Value:
        y = self._norm(y, layer / norm) if norm else y
        return layer(Add(), x, self._dropout(y, layer, self.config.resid_pdrop, f"{name}/dropout"), name=name)

    def _attention(self, x: Value, module: Submodule, number: int) -> Value:
        config, cache = self.config, self.cache
        q, k, v = self._projections(x, module)
        q, k, v = self._positioned(q, module, "q"), self._positioned(k, module, "k"), self._by_head(v, module)
        if cache:
            k, v = _cached(k, v, module, cache)
        dropout = config.attention_dropout * self.is_training
        attention = Attention(
            scale=config.attention_scale(number),
            is_causal=True,
            softcap=config.attn_logit_softcapping or 0.0,
            left_window_size=(config.window(number) or 0) - 1,
            layout="BSND",
            dropout=dropout,
        )
        seed = module(RandomSeed(), name="seed") if dropout else None
        context = module(attention, q, k, v, self.mask, cache.lengths if cache else None, seed)
        joined = module.view(context, *x.shape[:2], config.num_attention_heads * config.depth)
        return self._linear(joined, module / config.family.names.attention_out, x.shape[2], config.attention_bias)

    def _projections(self, x: Value, module: Submodule) -> tuple[Value, ...]:
        config, bias = self.config, self.config.attention_bias or self.config.qkv_bias
        widths = tuple(heads * config.depth for heads in (config.num_attention_heads, *[config.key_heads] * 2))
        if fused := config.family.names.fused_qkv:
            together = self._linear(x, module / fused, sum(widths), bias)
            return module.node(Split(axis=2, split=widths), together, name="split").outputs
        return tuple(
            self._linear(x, module / f"{of}_proj", width, bias) for of, width in zip("qkv", widths, strict=True)
        )

    def _by_head(self, x: Value, module: Submodule) -> Value:
        return module.view(x, *x.shape[:2], x.shape[2] // self.config.depth, self.config.depth)

    def _positioned(self, x: Value, module: Submodule, of: str) -> Value:
        """Queries or keys by head, normalised if the family does that, and turned to their positions."""
        if self.config.family.normalizes_heads:
            x = module.view(self._norm(self._by_head(x, module), module / f"{of}_norm"), *x.shape)
        if self.angles:
            rotary = RotaryEmbedding(num_heads=x.shape[2] // self.config.depth)
            x = module(rotary, x, *self.angles, *([self.cache.positions] if self.cache else []), name=f"{of}_rotary")
        return self._by_head(x, module)

    def _mlp(self, x: Value, module: Submodule, width: int) -> Value:
        names, bias = self.config.family.names, self.config.mlp_bias
        if names.gate:
            gate, up = (self._linear(x, module / name, width, bias) for name in (names.gate, names.up))
            inner = self._gated(gate, up, module)
        else:
            inner = module(self.config.activation, self._linear(x, module / names.up, width, bias), name="act")
        return self._linear(inner, module / names.down, x.shape[-1], bias)

    def _gated(self, gate: Value, up: Value, module: Submodule) -> Value:
        match self.config.activation:
            case Swish():
                return module(SwiGLU(), gate, up, name="act")
            case Gelu(approximate):
                return module(GeGLU(approximate), gate, up, name="act")
        return module(Mul(), module(self.config.activation, gate, name="act"), up, name="gated")

    def _mixture(self, x: Value, module: Submodule) -> Value:
        config = self.config
        tokens = module.view(x, x.shape[0] * x.shape[1], x.shape[2])
        logits = self._linear(tokens, module / "gate", config.num_experts)
        gating = MoeGating(config.num_experts_per_tok, config.norm_topk_prob)
        probabilities, choices = module.node(gating, logits, name="route").outputs
        copies, rows, counts = module.node(MoePermute(config.num_experts), tokens, choices, name="permute").outputs
        results = self._experts(copies, counts, module / "experts")
        y = module.view(module(MoeUnpermute(), results, rows, probabilities, name="unpermute"), *x.shape)
        if width := config.shared_expert_intermediate_size:
            share = module(Sigmoid(), self._linear(x, module / "shared_expert_gate", 1), name="share")
            shared = module(Mul(), self._mlp(x, module / "shared_expert", width), share, name="shared")
            return module(Add(), y, shared, name="add")
        return y

    def _experts(self, x: Value, counts: Value, module: Submodule) -> Value:
        """A checkpoint has a module for each expert, or all of them in two tensors, as transformers 5 holds them."""
        names, width, is_fused = self.config.family.names, self.config.expert_width, module.has("gate_up_proj")

        def product(rows: Value, name: str, features: int) -> Value:
            member = name if is_fused else f"{EVERY_EXPERT}.{name}.weight"
            matrices = module.parameter(member, self.config.num_experts, features, rows.shape[1])
            return (module / name)(ExpertMatMul(transB=True), rows, matrices, counts)

        if is_fused:
            halves = Split(axis=1, split=(width, width))
            gate, up = module.node(halves, product(x, "gate_up_proj", 2 * width), name="split").outputs
        else:
            gate, up = product(x, names.gate, width), product(x, names.up, width)
        return product(self._gated(gate, up, module), "down_proj" if is_fused else names.down, x.shape[1])

    def _linear(self, x: Value, module: Submodule, features: int, bias: bool = False) -> Value:
        is_transposed = not self.config.family.inputs_first
        weight = module.parameter("weight", *((features, x.shape[-1]) if is_transposed else (x.shape[-1], features)))
        if bias:
            return module(Gemm(transB=is_transposed), x, weight, module.parameter("bias", features))
        return module(MatMul(transB=is_transposed), x, weight)

    def _norm(self, x: Value, module: Submodule) -> Value:
        epsilon, weight = self.config.rms_norm_eps, module.parameter("weight", x.shape[-1])
        if (kind := self.config.family.norm) == "layer":
            return module(LayerNormalization(epsilon=epsilon), x, weight, module.parameter("bias", x.shape[-1]))
        return module((GemmaRMSNorm if kind == "gemma" else RMSNormalization)(epsilon=epsilon), x, weight)

    def _dropout(self, x: Value, module: Submodule, ratio: float, name: str = "dropout") -> Value:
        return module(Dropout(ratio=ratio), x, name=name) if ratio and self.is_training else x


def _cached(k: Value, v: Value, module: Submodule, cache: CacheAccess) -> tuple[Value, ...]:
    """The layer's caches, once they hold `k` and `v` too."""
    empty = Weight.filled(TensorType(k.dtype, (k.shape[0], cache.capacity, *k.shape[2:])), 0)
    held = (module(KVCache(empty, module.name_of(name)), name=name) for name in ("key_cache", "value_cache"))
    return module.node(AssignCache(), *held, k, v, cache.positions, name="cache").outputs


def _times(x: Value, factor: float, module: Submodule, name: str) -> Value:
    return module(Mul(), x, module(Constant(Weight.of(factor, x.dtype)), name=f"{name}/factor"), name=name)
