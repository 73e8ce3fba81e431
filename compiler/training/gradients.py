"""A graph with its backward pass, as the stages of a training step hand it on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.storage import Variable
from npulab.compiler.parallel.mesh import RankGroups
from npulab.compiler.passes.rewrite import rebuild


def variables_in(graph: Graph) -> dict[str, Value]:
    return {node.op.name: node.output for node in graph.nodes if isinstance(node.op, Variable)}


class Sharded(IntEnum):
    """How much of a parameter its replicas have shared out under ZeRO. Each level includes those before it."""

    NOTHING = 0
    UPDATE = 1
    """The optimiser's state and its work. The gradient is then a shard, which is summed over the replicas already."""
    PARAMETER = 2


@dataclass(frozen=True, order=True)
class Holding:
    """The ranks that hold the same values of a parameter, by how their gradients of it relate."""

    replicas: RankGroups
    """Those that see other data. Their gradients are summed."""
    sharers: tuple[RankGroups, ...] = ()
    """Those that each do a part of its work on the same data, as stages do for a tied weight. They sum theirs too."""
    copies: int = 1
    """How many ranks work out each of those gradients alike, and so need no exchange."""
    is_late: bool = False
    """Whether some of them run another graph, in which the gradient is ready at another point."""
    sharded: Sharded = Sharded.NOTHING

    @property
    def sums(self) -> list[RankGroups]:
        """The groupings in which the gradient is yet to be summed, one after the other."""
        groupings = self.sharers if self.sharded else (*self.sharers, self.replicas)
        return [ranks for ranks in groupings if ranks.size > 1]

    @property
    def is_exchanged(self) -> bool:
        return bool(self.sums or self.sharded)

    @property
    def holders(self) -> int:
        """How many ranks end with the same sum."""
        return self.copies * math.prod(ranks.size for ranks in self.sums)


@dataclass(frozen=True)
class Differentiated:
    graph: Graph
    """Its output is the loss, if it has one. It need not reach the gradients."""
    gradients: Mapping[str, Value]
    """By parameter, in the order in which they become ready."""
    holdings: Mapping[str, Holding]

    @cached_property
    def whole(self) -> Graph:
        """The graph with the nodes of its gradients, as its last effects."""
        return replace(self.graph, effects=(*self.graph.effects, *(grad.node for grad in self.gradients.values())))

    def rebuilt(self, change: Callable[[Node, Node], Node]) -> "Differentiated":
        """A copy, made node by node. `change` gets each node and its copy, and returns what stands for it."""
        copies: dict[Node, Node] = {}
        whole = rebuild(self.whole, lambda node, copy: copies.setdefault(node, change(node, copy)))
        gradients = {name: copies[grad.node].outputs[grad.index] for name, grad in self.gradients.items()}
        return replace(
            self, graph=replace(whole, effects=whole.effects[: len(self.graph.effects)]), gradients=gradients
        )
