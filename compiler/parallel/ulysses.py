"""DeepSpeed's Ulysses: around attention, an all-to-all trades a rank's part of the sequence for a part of the heads."""

import math
from collections.abc import Sequence

from npulab.compiler.graph import Node, Value, origin
from npulab.compiler.graph.sharding import LocalPart
from npulab.compiler.ops.arithmetic import Expand, add, mul
from npulab.compiler.ops.attention import Attention, AttentionGrad
from npulab.compiler.ops.collectives import AllToAll
from npulab.compiler.ops.reduction import ReduceSum
from npulab.compiler.ops.resharding import OwnShard
from npulab.compiler.ops.ring_attention import SEEDS_APART
from npulab.compiler.ops.shapes import replaced
from npulab.compiler.ops.storage import scalar
from npulab.compiler.ops.views import reshape
from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.compiler.parallel.resharding import among
from npulab.simulator.errors import InputError, nearest_divisors


class UlyssesExchange:
    """The heads are cut in a block for each rank of `tp`, so that the next pass can give each rank its block."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._among = mesh, among(mesh, Axis.CP)

    def require_possible(self, op: Attention, node: Node) -> None:
        tp, cp, heads = self._mesh.tp, self._mesh.cp, node.output.shape[op.head_axis]
        if heads % (tp * cp):
            sizes = [size for size in nearest_divisors(cp, heads // tp) if size > 1 and not heads % tp]
            others = [f"--cp {' or '.join(map(str, sizes))}"] * bool(sizes)
            raise InputError(
                f"{f'--tp {tp} × ' * (tp > 1)}--cp {cp} does not divide the {heads} heads of {node.name!r}, which "
                f"Ulysses shares out; try {', or '.join([*others, '--cp-kind ring'])}"
            )

    def forward(
        self, op: Attention, part: LocalPart, operands: Sequence[Value | None]
    ) -> tuple[Value, Sequence[Value]]:
        """The rank's part of the result, and what `backward` needs: the result, queries, keys and values by head."""
        by_head = [self._to_heads(x, name, op, part) for name, x in zip("qkv", filter(None, operands), strict=False)]
        limits = self._limits(operands, part)
        with origin(part.whole.origin):
            result = op(*by_head, *limits)
        return self._to_sequence(result, "result", op, part, part.shape[op.head_axis]), (result, *by_head)

    def backward(
        self, op: Attention, part: LocalPart, grad: Value, operands: Sequence[Value | None], saved: Sequence[Value]
    ) -> list[Value]:
        grad, limits = self._to_heads(grad, "result", op, part), self._limits(operands, part)
        with origin(part.whole.origin):
            by_head = AttentionGrad(op).node(grad, *saved, *limits).outputs
        heads = (value.shape[op.head_axis] for value in part.whole.outputs)
        return [self._to_sequence(x, name, op, part, own) for name, x, own in zip("qkv", by_head, heads, strict=True)]

    def _to_heads(self, x: Value, name: str, op: Attention, part: LocalPart) -> Value:
        """Heads that are too few to share out are repeated first."""
        axis, heads = op.head_axis, x.shape[op.head_axis]
        if (times := math.lcm(heads, self._mesh.tp * self._mesh.cp) // heads) > 1:
            with origin(part.whole.origin.derived(f"{name}/repeat")):
                copies = Expand(replaced(x.shape, axis, heads, times))(reshape(x, replaced(x.shape, axis, heads, 1)))
                x = reshape(copies, replaced(x.shape, axis, heads * times))
        with origin(part.whole.origin.derived(f"{name}/to heads")):
            return AllToAll(axis=axis, blocks=self._mesh.tp, join_axis=op.sequence_axis, **self._among)(x)

    def _to_sequence(self, x: Value, name: str, op: Attention, part: LocalPart, heads: int) -> Value:
        """The gradients of a repeated head are added up."""
        axis = op.head_axis
        with origin(part.whole.origin.derived(f"{name}/to sequence")):
            x = AllToAll(axis=op.sequence_axis, join_axis=axis, join_blocks=self._mesh.tp, **self._among)(x)
        if (times := x.shape[axis] // heads) == 1:
            return x
        with origin(part.whole.origin.derived(f"{name}/sum")):
            return ReduceSum((axis + 1,), keepdims=False)(reshape(x, replaced(x.shape, axis, heads, times)))

    def _limits(self, operands: Sequence[Value | None], part: LocalPart) -> tuple[Value | None, ...]:
        """The mask, lengths and seed for the rank's heads."""
        mask, lengths, seed = (*operands[3:], None, None, None)[:3]
        if mask and mask.type.rank >= 3 and mask.shape[-3] > 1:
            mask = OwnShard(part.ranks, mask.type.rank - 3, self._mesh.tp)(mask, part.position())
        return mask, lengths, seed and add(seed, mul(part.position(), scalar(SEEDS_APART, seed)))
