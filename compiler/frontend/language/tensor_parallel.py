"""How a language model is split over the `tp` axis, as in Megatron-LM.

The ranks must get equal parts. So the decoder is built with its vocabulary padded, and with its key-value heads
repeated if there are fewer than ranks. Neither changes a result.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from npulab.compiler.frontend.language.checkpoint import Checkpoint
from npulab.compiler.frontend.language.config import DecoderConfig
from npulab.compiler.frontend.language.decoder import HEAD
from npulab.compiler.graph import Graph, Weight
from npulab.compiler.graph.placements import Shard
from npulab.compiler.ops.indexing import Gather
from npulab.compiler.ops.movement import Pad
from npulab.compiler.ops.storage import Constant, KVCache, constant
from npulab.compiler.parallel.plans import LayerStyle, ParameterCut, Plan, nearest_tp, plan_for
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Shape
from npulab.simulator.units import round_up

_BY_KEY_HEAD = ParameterCut(Shard(2))


def styles(config: DecoderConfig) -> dict[str, LayerStyle]:
    """The style of each module, by the end of its path. Norms, routers and learnt positions stay whole."""
    names = config.family.names
    columns = (names.fused_qkv or "[qkv]_proj", names.gate, names.up, "gate_proj", "up_proj", "gate_up_proj")
    rows = (names.attention_out, names.down, "down_proj")
    layers = dict.fromkeys(filter(None, columns), LayerStyle.COLUMN) | dict.fromkeys(rows, LayerStyle.ROW)
    return {f"*{names.embedding}": LayerStyle.ROW, HEAD: LayerStyle.COLUMN} | {
        f"*.{end}": each for end, each in layers.items()
    }


def plan(graph: Graph, config: DecoderConfig, tp: int) -> Plan:
    """The plan for a graph that was built from `widened(config, tp)`."""
    cuts = plan_for(graph, styles(config), tp, may_miss=True)
    cuts |= {name: replace(cuts[name], size=config.vocab_size) for name in cuts if _is_by_token(name, config)}
    cuts |= {name: replace(cuts[name], copies=max(tp // config.key_heads, 1)) for name in cuts if _is_by_key_head(name)}
    return cuts | {node.op.name: _BY_KEY_HEAD for node in graph.nodes if isinstance(node.op, KVCache)}


def misfits(config: DecoderConfig, tp: int) -> list[str]:
    """The model's sizes that `tp` ranks cannot share, in words."""
    odd = [f"{size} {what}" for what, size in _divided(config) if size % tp]
    if config.key_heads % tp and tp % config.key_heads:
        odd.append(f"{config.key_heads} key-value heads, and is no multiple of them")
    return odd


def widened(config: DecoderConfig, tp: int) -> DecoderConfig:
    """The config of an equal model that `tp` ranks can share."""
    if odd := misfits(config, tp):
        advice = nearest_tp(tp, config.num_attention_heads, lambda size: not misfits(config, size))
        raise InputError(f"--tp {tp} does not divide the model's {odd[0]}; {advice}")
    changes = {"vocab_size": round_up(config.vocab_size, tp), "num_key_value_heads": max(config.key_heads, tp)}
    return config.model_copy(update=changes)


class WidenedCheckpoint(Checkpoint):
    """A checkpoint's weights, in the shapes of its `widened` config."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig) -> None:
        super().__init__(checkpoint.name, checkpoint.tensors)
        self._config = config

    def stored(self, name: str, shape: Shape, copy: str = "") -> Weight:
        config, (rows, *rest) = self._config, shape
        if _is_by_token(name, config) and rows > config.vocab_size:
            own = Constant(super().stored(name, (config.vocab_size, *rest), copy))()
            wide = Pad((0, rows - config.vocab_size), axes=(0,))(own)
        elif _is_by_key_head(name) and rows > (features := config.key_heads * config.depth):
            own = Constant(super().stored(name, (features, *rest), copy))()
            repeated = np.arange(features).reshape(-1, config.depth).repeat(rows // features, 0)
            wide = Gather()(own, constant(repeated.ravel(), np.int64))
        else:
            return super().stored(name, shape, copy)
        assert wide.weight
        return wide.weight


def _divided(config: DecoderConfig) -> Iterator[tuple[str, int]]:
    """The sizes that `tp` must divide."""
    is_sparse = {config.has_experts(layer) for layer in range(config.num_hidden_layers)}
    yield "attention heads", config.num_attention_heads
    if False in is_sparse:
        yield "features of the MLP", config.mlp_width
    if True in is_sparse:
        yield "features of an expert", config.expert_width
        yield "features of the shared expert", config.shared_expert_intermediate_size


def _is_by_token(parameter: str, config: DecoderConfig) -> bool:
    return parameter.endswith((f"{config.family.names.embedding}.weight", f"{HEAD}.weight"))


def _is_by_key_head(parameter: str) -> bool:
    return parameter.split(".")[-2] in ("k_proj", "v_proj")
