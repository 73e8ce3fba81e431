"""A graph as the mesh pass reads it: its tensors, with views seen through, and the ways to cut its nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from npulab.compiler.graph import Graph, Node, Op, Value
from npulab.compiler.graph.placements import Placement, Shard
from npulab.compiler.graph.sharding import LocalPart, ShardingRule, Way
from npulab.compiler.ops.views import View


class Rules:
    """How nodes are cut along an axis: by their ops' own rules, unless a subclass knows others."""

    is_zigzag = False
    """Whether each block of a shard has `2 * ranks` runs, of which rank i holds the ith and the ith from the end."""
    cuts_sequence = False
    """Whether each tensor that has the sequence is made in shards, and not only those that are summed."""

    def of(self, node: Node) -> ShardingRule:
        return node.op.sharding(node)

    def must_cut(self, node: Node) -> bool:
        """Whether the node is cut along the sequence, whatever that costs."""
        return False

    def local(self, part: LocalPart) -> Op | Node | Sequence[Value]:
        """As `Op.local`, or else the rank's part of each output."""
        return part.whole.op.local(part)


OWN_RULES = Rules()


class Tensors:
    """A tensor has one flat placement for all its views, so that three views of it need only one gather."""

    def __init__(self, graph: Graph, ranks: int, rules: Rules = OWN_RULES) -> None:
        self.rules, self.runs = rules, ranks * (1 + rules.is_zigzag)
        """How many runs each block of a shard has."""
        self.rule: Callable[[Node], ShardingRule] = cache(rules.of)
        self.nodes: list[Node] = []
        """All but the views that are seen through."""
        self.of: dict[Value, Value] = {}
        """The tensor that each value is a view of, or else the value itself."""
        readers: defaultdict[Value, list[Node]] = defaultdict(list)
        self.readers: Mapping[Value, list[Node]] = readers
        named = {*graph.effects, *(value.node for value in graph.outputs.values())}
        named.update(earlier for node in graph.nodes for earlier in node.after)
        for node in graph.nodes:
            if isinstance(node.op, View) and not node.after and node not in named:
                self.of[node.output] = self.of[node.inputs[0]]
                continue
            self.nodes.append(node)
            self.of.update((value, value) for value in node.outputs)
            for value in node.inputs:
                readers[self.of[value]].append(node)

    def cuts(self, node: Node, lies: Callable[[Value], Placement | None]) -> Iterator[Way]:
        """The ways to cut a node that agree with how one of its operands' tensors `lies`."""
        found: list[Way] = []
        for operand, value in enumerate((*node.inputs, *node.outputs)):
            flat = lies(self.of[value])
            shard = flat.unflattened(value.shape, self.runs) if isinstance(flat, Shard) else None
            is_new = shard and not any(way.operands[operand] == shard for way in found)
            if shard and is_new and (way := self.rule(node).cut(node, operand, shard, self.runs)):
                found.append(way)
                yield way

    def shards_in(self, node: Node, way: Way) -> dict[Value, Shard]:
        """The flat shard of each tensor that `way` cuts."""
        operands = zip((*node.inputs, *node.outputs), way.operands, strict=True)
        return {self.of[value]: each.flat(value.shape) for value, each in operands if isinstance(each, Shard)}
