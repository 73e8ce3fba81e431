"""What one rank holds of each tensor, and the collectives and kernels that bring it into another placement."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from npulab.compiler.graph import Node, Origin, Value, origin
from npulab.compiler.graph.placements import PARTIAL, WHOLE, Placement, Shard, flattened, local_shape
from npulab.compiler.graph.weights import Position
from npulab.compiler.ops.collectives import AllGather, AllReduce, AllToAll, ReduceScatter
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.resharding import OwnShard, ShardAsPartial, WholeAsPartial, Zigzag
from npulab.compiler.ops.storage import Clear, Constant
from npulab.compiler.ops.views import reshape
from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.compiler.parallel.tensors import Tensors

ALL_REDUCE_COST = 2
"""An all-reduce moves as much as a reduce-scatter and an all-gather together."""


class PlacedValue(NamedTuple):
    value: Value
    placement: Placement


def among(mesh: Mesh, axis: Axis) -> dict[str, Any]:
    """The attributes of a collective along `axis`."""
    return {"groups": mesh.along(axis).groups, "mesh_axis": str(axis), "may_narrow": True}


class Resharder:
    def __init__(self, tensors: Tensors, mesh: Mesh, axis: Axis, sequence: Mapping[Value, Shard]) -> None:
        self.position = Position(mesh.stride(axis), mesh.size(axis))
        self._tensors, self._ranks, self._sequence = tensors, mesh.size(axis), sequence
        self._among = among(mesh, axis)
        self._held: dict[Value, PlacedValue] = {}
        """For each tensor, the rank's own and its flat placement."""
        self._others: dict[Hashable, Value] = {}
        """The other placements into which tensors have been brought."""

    def hold(self, tensor: Value, own: Value, placement: Placement) -> None:
        self._held[tensor] = PlacedValue(own, flattened(placement, tensor.shape))

    def placement(self, value: Value) -> Placement | None:
        """The flat placement of a value's tensor, once that is made."""
        held = self._held.get(self._tensors.of[value])
        return held.placement if held else None

    def cost(self, value: Value, wanted: Placement, reader: Node) -> float:
        """The bytes that a rank sends for `read`, if the ranks are many."""
        value = self._untransposed(value, wanted) or value
        lies, nbytes = self.placement(value), value.type.nbytes
        if lies is WHOLE or self._at_hand(value, wanted, reader):
            return 0
        if lies is PARTIAL:
            return ALL_REDUCE_COST * nbytes if wanted is WHOLE else nbytes
        if self._at_hand(value, WHOLE, reader):
            return 0
        if self._goes_directly(value, wanted):
            return 0 if wanted is PARTIAL else nbytes / self._ranks
        return nbytes

    def read(self, value: Value, wanted: Placement, reader: Node) -> Value:
        """What the rank has of `value` in the placement `wanted`."""
        if wanted is WHOLE and self.placement(value) is PARTIAL and (shard := self._along_sequence(value)):
            self.read(value, shard, reader)  # it sends as much as an all-reduce, and leaves a shard to keep
        if not (own := self._at_hand(value, wanted, reader)):
            own = self._others[self._key(value, wanted, reader)] = self._converted(value, wanted, reader)
            if self.placement(value) is PARTIAL:  # it is summed once, and then the sum serves all
                self._held[self._tensors.of[value]] = PlacedValue(own, flattened(wanted, value.shape))
        return self._viewed(own, value, wanted)

    def own_position(self) -> Value:
        return Constant(self.position.weight)()

    def gathered(self, own: Value) -> Value:
        return AllGather(**self._among)(own)

    def _at_hand(self, value: Value, wanted: Placement, reader: Node) -> Value | None:
        held = self._held[self._tensors.of[value]]
        if held.placement == flattened(wanted, value.shape):
            return held.value
        return self._others.get(self._key(value, wanted, reader))

    def _key(self, value: Value, wanted: Placement, reader: Node) -> Hashable:
        """Each phase gathers a shard of the sequence anew, so that only the shard is kept for the backward pass."""
        tensor = self._tensors.of[value]
        is_passing = self.placement(value) == self._sequence.get(tensor)
        return tensor, flattened(wanted, value.shape), reader.phase if is_passing else None

    def _along_sequence(self, value: Value) -> Shard | None:
        flat = self._sequence.get(self._tensors.of[value])
        return flat and flat.unflattened(value.shape, self._tensors.runs)

    def _untransposed(self, value: Value, wanted: Placement) -> Value | None:
        """What to gather in place of a transposed shard. One gather then serves both products of a backward pass."""
        match tensor := self._tensors.of[value]:
            case Value(Transpose(), [x]) if wanted is WHOLE and not tensor.node.after:
                is_first = not isinstance(self._tensors.of[x].op, Transpose)
                return x if is_first and all(isinstance(self.placement(each), Shard) for each in (x, tensor)) else None
        return None

    def _goes_directly(self, value: Value, wanted: Placement) -> Shard | None:
        """The shard that `value` is, if it can become `wanted` without being whole on the way."""
        lies = self.placement(value)
        shard = lies.unflattened(value.shape, self._tensors.runs) if isinstance(lies, Shard) else None
        if isinstance(wanted, Shard):
            return shard if shard and shard.dim != wanted.dim else None
        return shard if wanted is PARTIAL else None

    def _converted(self, value: Value, wanted: Placement, reader: Node) -> Value:
        own, lies = self._held[self._tensors.of[value]]
        if source := self._untransposed(value, wanted):
            transpose, whole = self._tensors.of[value].node, self.read(source, WHOLE, reader)
            return transpose.with_inputs([whole], (), self._serving(value, reader, "whole")).output
        if lies is PARTIAL:
            return self._summed(self._viewed(own, value, PARTIAL), value, wanted, reader)
        if isinstance(lies, Shard) and wanted is WHOLE:
            return self._joined(own, value, lies, reader)
        if (shard := self._goes_directly(value, wanted)) and not self._at_hand(value, WHOLE, reader):
            return self._recut(self._viewed(own, value, shard), value, shard, wanted, reader)
        return self._taken(self.read(value, WHOLE, reader), value, wanted, reader)

    def _joined(self, own: Value, value: Value, flat: Shard, reader: Node) -> Value:
        with origin(self._serving(value, reader, "all-gather")):
            shard = flat.unflattened(value.shape, self._tensors.runs)
            own, shard = (self._viewed(own, value, shard), shard) if shard else (reshape(own, [own.type.size]), flat)
            return self._in_order(AllGather(axis=shard.dim, blocks=shard.blocks, **self._among)(own), shard)

    def _summed(self, partial: Value, value: Value, wanted: Placement, reader: Node) -> Value:
        if isinstance(wanted, Shard):
            with origin(self._serving(value, reader, "reduce-scatter")):
                scatter = ReduceScatter(axis=wanted.dim, blocks=wanted.blocks, **self._among)
                return scatter(self._by_rank(partial, wanted))
        with origin(self._serving(value, reader, "all-reduce")):
            return AllReduce(**self._among)(partial)

    def _recut(self, own: Value, value: Value, shard: Shard, wanted: Placement, reader: Node) -> Value:
        if isinstance(wanted, Shard):
            joined: dict[str, Any] = {"join_axis": shard.dim, "join_blocks": shard.blocks}
            with origin(self._serving(value, reader, "all-to-all")):
                exchange = AllToAll(axis=wanted.dim, blocks=wanted.blocks, **joined, **self._among)
                return self._in_order(exchange(self._by_rank(own, wanted)), shard)
        with origin(self._serving(value, reader, "as partial")):
            return self._in_order(ShardAsPartial(self._ranks, shard.dim, shard.blocks)(own, self.own_position()), shard)

    def _taken(self, whole: Value, value: Value, wanted: Placement, reader: Node) -> Value:
        if isinstance(wanted, Shard):
            with origin(self._serving(value, reader, "own shard")):
                cut = OwnShard(self._ranks, wanted.dim, wanted.blocks)
                own = cut(self._by_rank(whole, wanted), self.own_position())
                return Constant(own.weight)() if own.weight else own  # so that no pipeline's stage sends it on
        with origin(self._serving(value, reader, "as partial")):
            return whole if isinstance(whole.op, Clear) else WholeAsPartial()(whole, self.own_position())

    def _by_rank(self, whole: Value, shard: Shard) -> Value:
        """`whole`, with each rank's runs side by side, as collectives cut and join them."""
        return Zigzag(self._ranks, shard.dim, shard.blocks)(whole) if self._tensors.rules.is_zigzag else whole

    def _in_order(self, joined: Value, shard: Shard) -> Value:
        undo = Zigzag(self._ranks, shard.dim, shard.blocks, undoes=True)
        return undo(joined) if self._tensors.rules.is_zigzag else joined

    def _viewed(self, own: Value, value: Value, placement: Placement) -> Value:
        if own.shape == (shape := local_shape(value.shape, placement, self._ranks)):
            return own
        is_view = self._tensors.of[value] is not value
        with origin(value.node.origin if is_view else own.node.origin.derived("view")):
            return reshape(own, shape)

    def _serving(self, value: Value, reader: Node, what: str) -> Origin:
        """Named after the tensor, and in the scope of the node that needs it."""
        tensor = self._tensors.of[value]
        what = what if reader.phase is tensor.node.phase else f"{reader.phase} {what}"
        return reader.origin.serving(f"{tensor.node.name}/{what}", f"{tensor.name}/{what}")
