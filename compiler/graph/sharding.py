"""An op's sharding rule: the ways in which ranks can share a node's work without exchanging anything."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npulab.compiler.graph.nodes import Node, Value, with_gaps
from npulab.compiler.graph.placements import PARTIAL, WHOLE, Placement, Shard
from npulab.simulator.program.tensors import Shape, is_float

UNCUT = "."
"""The label of a dimension that no rank can work on a part of."""
_NUMBERED = 0x100


def labels(count: int, uncut: Iterable[int] = (), *, first: int = 0) -> str:
    """A label for each of `count` dimensions but the `uncut` ones. None of them is a letter that a rule spells out."""
    left_out = {dim % count for dim in uncut}
    return "".join(UNCUT if dim in left_out else chr(_NUMBERED + first + dim) for dim in range(count))


class Way(NamedTuple):
    """The placements in which a node takes its inputs, and then gives its outputs."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    label: str = ""
    """The label of the dimensions that it cuts, if any."""

    @property
    def operands(self) -> tuple[Placement, ...]:
        return self.inputs + self.outputs


@dataclass(frozen=True)
class ShardingRule:
    """Labels for the operands' dimensions, as in an einsum. All dimensions with one label can be cut together.

    An input without that label is then whole, and an output without it a partial sum. As in broadcasting, labels
    line up from the right, and a dimension of size 1 has none.
    """

    inputs: Sequence[str] = ()
    """By argument, counting the absent ones."""
    outputs: Sequence[str] = ()
    linear: Sequence[Collection[int]] = ()
    """The sets of inputs that may be partial sums together, which makes the outputs so."""
    added: Collection[int] = ()
    """The inputs that are added to a sum, and so must be partial where it is."""
    unsummed: Collection[int] = ()
    """The outputs that are whole where others would be partial sums."""
    pinned: Collection[int] = ()
    """The inputs that must be taken as they lie."""
    periods: Mapping[str, int] = field(default_factory=dict)
    """For a label on dimensions of different sizes, the length of the stretches that are each cut alike."""
    units: Mapping[str, int] = field(default_factory=dict)
    """For a label, how many things its dimensions hold that cannot be cut in two."""
    contiguous: Collection[str] = ()
    """The labels that can be cut only as one block."""

    @classmethod
    def alike(cls, node: Node, uncut: Iterable[int] = (), linear: Sequence[Collection[int]] = ()) -> "ShardingRule":
        """The rule of an op that treats all positions alike, except along the `uncut` axes."""
        shared = labels(max((value.type.rank for value in (*node.inputs, *node.outputs)), default=0), uncut)
        return cls([shared] * (len(node.inputs) + len(node.absent)), [shared] * len(node.outputs), linear)

    def labels_of(self, node: Node) -> list[str]:
        """For each input and then each output, a label for every dimension."""
        present = [each for position, each in enumerate(self.inputs) if position not in node.absent]
        return [*_lined_up(present, node.inputs), *_lined_up(self.outputs, node.outputs)]

    def cut(self, node: Node, operand: int, shard: Shard, ranks: int) -> Way | None:
        """The way in which one of the inputs and outputs, by its position among them all, is `shard`."""
        labelled, values = self.labels_of(node), (*node.inputs, *node.outputs)
        label = labelled[operand][shard.dim]
        size, period = values[operand].shape[shard.dim], self.periods.get(label)
        blocks, left = divmod(shard.blocks * period, size) if period else (shard.blocks, 0)
        if label == UNCUT or left or self.units.get(label, 0) % (blocks * ranks):
            return None
        if blocks > 1 and label in self.contiguous:
            return None
        found: list[Placement | None] = []
        for own, value in zip(labelled, values, strict=True):
            if (dim := own.find(label)) < 0:
                found.append(None)
                continue
            found.append(placed := Shard(dim, blocks * value.shape[dim] // period if period else blocks))
            if not placed.fits(value.shape, ranks) or own.count(label) > 1:
                return None
        inputs, outputs = found[: len(node.inputs)], found[len(node.inputs) :]
        results = tuple(each or self._summed(position) for position, each in enumerate(outputs))
        once = self.added if PARTIAL in results else ()
        return Way(tuple(each or (PARTIAL if at in once else WHOLE) for at, each in enumerate(inputs)), results, label)

    def on_partial_sums(self, node: Node) -> Iterator[Way]:
        """The ways in which partial sums pass through the node. Those of integers would not survive a division."""
        for group in self.linear if all(is_float(value.dtype) for value in node.outputs) else ():
            inputs = tuple(PARTIAL if position in group else WHOLE for position in range(len(node.inputs)))
            yield Way(inputs, tuple(map(self._summed, range(len(node.outputs)))))

    def _summed(self, output: int) -> Placement:
        return WHOLE if output in self.unsummed else PARTIAL


class ViewRule(ShardingRule):
    """The rule of an op that gives its input's elements in their order, whatever the shape."""

    def cut(self, node: Node, operand: int, shard: Shard, ranks: int) -> Way | None:
        shapes = node.inputs[0].shape, node.output.shape
        taken, given = (shard.flat(shapes[operand]).unflattened(shape, ranks) for shape in shapes)
        return Way((taken,), (given,), labels(len(shapes[1]))[given.dim]) if taken and given else None


@dataclass(frozen=True)
class LocalPart:
    """One rank's part of a node whose dimensions with `label` are cut."""

    whole: Node
    label: str
    ranks: int
    inputs: Sequence[Value]
    shape: Shape
    """That of the rank's first output."""
    position: Callable[[], Value]
    """Makes the rank's position among the `ranks`."""
    gathered: Callable[[Value], Value]
    """Joins all ranks' tensors along their first axis."""

    @property
    def arguments(self) -> list[Value | None]:
        """The `inputs`, with a gap for each that the node leaves open."""
        return with_gaps(self.inputs, self.whole.absent)

    @property
    def dim(self) -> int:
        """The dimension that is cut, where the rule has its `labels` by number."""
        return ord(self.label) - _NUMBERED


def _lined_up(given: Sequence[str], values: Sequence[Value]) -> Iterator[str]:
    for position, value in enumerate(values):
        own = (given[position] if position < len(given) else "").rjust(value.type.rank, UNCUT)
        pairs = zip(own[len(own) - value.type.rank :], value.shape, strict=True)
        yield "".join(label if size > 1 else UNCUT for label, size in pairs)
