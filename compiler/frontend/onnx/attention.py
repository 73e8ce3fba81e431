"""ONNX's Attention also splits heads and extends a cache. Those become ops of their own around our kernel."""

from collections.abc import Sequence
from dataclasses import replace

from npulab.compiler.frontend.onnx.calls import OnnxCall
from npulab.compiler.frontend.onnx.own import attributes_of, require_legal_dtypes
from npulab.compiler.graph import Node, ShapeError, Value
from npulab.compiler.ops.attention import Attention, AttentionScores, Stage
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.movement import Concat, Pad, Transpose
from npulab.compiler.ops.views import reshape

_HEADS_AND_SEQUENCE = Transpose((0, 2, 1, 3))


def attention(call: OnnxCall) -> Sequence[Node]:
    require_legal_dtypes(call)
    attributes = attributes_of(call)
    query_heads, key_heads = attributes.pop("q_num_heads", 0), attributes.pop("kv_num_heads", 0)
    stage = attributes.pop("qk_matmul_output_mode", Stage.SCALED)
    attributes.pop("softmax_precision", None)  # the kernel takes it in float32 or wider
    if stage not in list(Stage):
        raise ShapeError(f"qk_matmul_output_mode must lie between 0 and {max(Stage):d}, got {stage}")
    q, k, v = filter(None, call.inputs[:3])
    mask, past_keys, past_values, lengths = map(call.input, range(3, 7))
    if bool(past_keys) != bool(past_values) or (past_keys and lengths):
        raise ShapeError("past_key and past_value come together, and without nonpad_kv_seqlen")

    with call.part("heads"):
        q, k, v = _by_head(q, query_heads), _by_head(k, key_heads), _by_head(v, key_heads)
    op = Attention.from_attributes(attributes)
    if past_keys and past_values:
        with call.part("cache"):
            k, v = Concat(2)(past_keys, k), Concat(2)(past_values, v)
        op = replace(op, past_length=past_keys.shape[2])
    with call.part("mask"):
        arguments = q, k, v, mask and _for_all_keys(mask, q, k.shape[2]), lengths
    y = op(*arguments)
    if call.operand.type.rank == 3:
        batch, heads, sequence, depth = y.shape
        with call.part("join"):
            y = reshape(_HEADS_AND_SEQUENCE(y), (batch, sequence, heads * depth))
    with call.part("scores"):
        scores = AttentionScores(op, stage)(*arguments)
    return call.giving(y, k, v, scores)


def _by_head(x: Value, heads: int) -> Value:
    if x.type.rank == 4:
        return x
    if x.type.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"needs four dimensions, or three and a number of heads that divides the last, got {x.type}")
    return _HEADS_AND_SEQUENCE(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)))


def _for_all_keys(mask: Value, q: Value, keys: int) -> Value:
    """Return a mask with a column for every key. One that is too short hides the keys beyond its end."""
    is_boolean = mask.dtype == bool
    if not is_boolean and mask.dtype != q.dtype:
        mask = Cast(q.dtype)(mask)
    if not mask.shape or mask.shape[-1] >= keys:
        return mask
    return Pad((0, keys - mask.shape[-1]), constant_value=False if is_boolean else -float("inf"), axes=(-1,))(mask)
