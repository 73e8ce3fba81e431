"""The graphs of a language model: one that gives every token's logits, and one for a step of generation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from npulab.compiler.frontend.language.checkpoint import WEIGHTS, Checkpoint
from npulab.compiler.frontend.language.config import DecoderConfig
from npulab.compiler.frontend.language.decoder import HEAD, CacheAccess, Decoder
from npulab.compiler.frontend.language.modules import Submodule
from npulab.compiler.frontend.language.tensor_parallel import WidenedCheckpoint, plan, widened
from npulab.compiler.frontend.signature import DeclaredInput
from npulab.compiler.graph import Graph, Value, Weight
from npulab.compiler.graph.weights import Stored
from npulab.compiler.limits import require_possible
from npulab.compiler.ops.indexing import GatherND
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.ranking import ArgMax
from npulab.compiler.ops.storage import Constant, named_input
from npulab.compiler.parallel.plans import Plan
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Shape, TensorType, dtype_named

INPUT_IDS, ATTENTION_MASK, LOGITS = "input_ids", "attention_mask", "logits"
POSITIONS, LENGTHS, LAST, NEXT_TOKENS = "positions", "lengths", "last", "next_tokens"
MAX_TOKENS = 1 << 24
"""The limit on a sequence's length, and on the sequences in a batch."""
_TOKEN, _POSITION = np.dtype(np.int64), np.dtype(np.int32)
Float: TypeAlias = np.dtype[Any]


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str
    config: DecoderConfig
    checkpoint: Checkpoint
    find: Callable[[str], Path | None]
    """Gives the checkpoint's file of that name, if it has one."""
    is_config_alone: bool
    """Whether the user named the config's file, so that no file beside it is read."""
    tp: int = 1
    """How many ranks are to share each layer. The graphs are the whole model's, in sizes that they can divide."""
    _tables: dict[TensorType, tuple[Weight, Weight]] = field(default_factory=dict)

    inputs = tuple(DeclaredInput(name, _TOKEN, ("batch", "sequence")) for name in (INPUT_IDS, ATTENTION_MASK))

    @property
    def dtype(self) -> Float:
        """The dtype of the checkpoint's largest tensor, or else the one that its config states."""
        types = (weight.type for weight in self.checkpoint.tensors.values())
        largest = max(types, key=lambda type: type.size, default=None)
        return largest.dtype if largest else dtype_named(self.config.dtype or "float32")

    def require_weights(self) -> None:
        if self.checkpoint.tensors:
            return
        serves = "so it serves only for --timing-only and --estimate"
        if self.is_config_alone:
            raise InputError(
                f"the config of {self.name!r} alone comes with no weights, {serves}\n"
                "  for values, name the folder or repository that holds its safetensors files"
            )
        raise InputError(
            f"{self.name!r} comes with no weights in {WEIGHTS} or its shards, {serves}\n"
            "  npulab reads no other format; transformers' save_pretrained writes this one"
        )

    def graph(self, shape: Shape, dtype: Float, *, is_masked: bool = False, is_training: bool = False) -> Graph:
        """The graph from `input_ids` of `shape`, and perhaps an `attention_mask`, to `logits`."""
        self._require_room(*shape)
        names = (INPUT_IDS, ATTENTION_MASK) if is_masked else (INPUT_IDS,)
        tokens, *masks = inputs = [named_input(name, TensorType(_TOKEN, shape)) for name in names]
        decoder = replace(self._decoder(dtype, (1, shape[1])), is_training=is_training)
        for mask in masks:
            keys = decoder.base(Cast(np.dtype(bool)), mask, name="mask")
            decoder = replace(decoder, mask=decoder.base.view(keys, shape[0], 1, 1, shape[1]))
        logits = decoder.logits(decoder.hidden_states(tokens))
        return Graph(tuple(inputs), {LOGITS: _named(logits, LOGITS)}, name=self.name)

    def step_graph(self, shape: Shape, capacity: int, dtype: Float) -> Graph:
        """The graph that adds tokens of `shape` to caches of `capacity`, and gives each sequence's likeliest next one.

        The tokens go to `positions`, and are the last of `lengths`. Of several, the one at `last` is continued.
        """
        batch, count = shape
        self._require_room(batch, capacity - 1)  # the last token is never fed
        types = {INPUT_IDS: TensorType(_TOKEN, shape), POSITIONS: TensorType(_POSITION, shape)}
        types[LENGTHS] = TensorType(_POSITION, (batch,))
        types |= {LAST: TensorType(_TOKEN, (batch, 1))} if count > 1 else {}
        inputs = {name: named_input(name, type) for name, type in types.items()}
        cache = CacheAccess(capacity, inputs[POSITIONS], inputs[LENGTHS])
        decoder = replace(self._decoder(dtype, (capacity,)), cache=cache)
        x, head = decoder.hidden_states(inputs[INPUT_IDS]), decoder.root / HEAD
        x = head(GatherND(batch_dims=1), x, inputs[LAST], name="last") if count > 1 else x
        logits = decoder.logits(head.view(x, batch, self.config.hidden_size))
        tokens = head(ArgMax(axis=1, keepdims=False), logits, name="greedy")
        return Graph(tuple(inputs.values()), {NEXT_TOKENS: _named(tokens, NEXT_TOKENS)}, name=self.name)

    def cache_bytes(self, batch: int, capacity: int, dtype: Float) -> int:
        """On each rank."""
        config, heads = self.config, max(self.config.key_heads // self.tp, 1)
        return 2 * config.num_hidden_layers * batch * capacity * heads * config.depth * dtype.itemsize

    def plan(self, graph: Graph) -> Plan:
        """How the parameters and caches of one of its graphs are cut."""
        return plan(graph, self.config, self.tp)

    @cached_property
    def _weights(self) -> Checkpoint:
        return WidenedCheckpoint(self.checkpoint, self.config) if self.tp > 1 else self.checkpoint

    def _require_room(self, batch: int, tokens: int) -> None:
        if not (1 <= batch <= MAX_TOKENS and 1 <= tokens <= MAX_TOKENS):
            raise InputError(
                f"a batch has 1 to {MAX_TOKENS:,} sequences of as many tokens, got {batch:,} of {tokens:,}"
            )
        require_possible(TensorType(_TOKEN, (batch, tokens, self.config.vocab_size)))
        if self.config.family.names.learnt_positions and tokens > (most := self.config.max_position_embeddings):
            raise InputError(f"{self.name!r} has learnt {most:,} positions, so it cannot take {tokens:,} tokens")

    def _decoder(self, dtype: Float, rows: Shape) -> Decoder:
        root, names = Submodule(self._weights, dtype), self.config.family.names
        base = root if root.has(f"{names.embedding}.weight") else root / names.base  # some are saved without a head
        decoder = Decoder(widened(self.config, self.tp), self.config.vocab_size, root, base, None)
        if names.learnt_positions:
            return decoder
        tables = zip(("cos", "sin"), self._angles(TensorType(dtype, (*rows, self.config.depth // 2))), strict=True)
        cos, sin = ((base / "rotary_emb")(Constant(table), name=name) for name, table in tables)
        return replace(decoder, angles=(cos, sin))

    def _angles(self, type: TensorType) -> tuple[Weight, Weight]:
        def table(function: np.ufunc) -> Weight:
            rope, (positions, pairs) = self.config.rope_parameters, type.shape[-2:]
            return Weight(
                type, Stored(lambda: rope.table(function, positions, 2 * pairs).astype(type.dtype).reshape(type.shape))
            )

        return self._tables.setdefault(type, (table(np.cos), table(np.sin)))


def _named(value: Value, name: str) -> Value:
    return value.node.with_origin(replace(value.node.origin, tensors=(name,))).output
