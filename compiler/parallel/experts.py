"""Expert parallelism: each rank along `ep` holds a run of every layer's experts, and multiplies only their rows.

Ranks that have tokens of their own send each copy to its expert's rank, and get the result back. Ranks that all have
the same tokens each take the copies for their own experts, and add up the results. No token is dropped either way.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from npulab.compiler.graph import Graph, Node, Value, origin
from npulab.compiler.graph.placements import Shard
from npulab.compiler.graph.weights import Position
from npulab.compiler.ops.collectives import AllReduce, AllToAll, AllToAllV
from npulab.compiler.ops.experts import ExpertMatMul, MoePermute, MoePermuteOwn, MoeRegroup, MoeUnpermute
from npulab.compiler.ops.reduction import ReduceSum
from npulab.compiler.ops.resharding import OwnShard
from npulab.compiler.ops.storage import Constant, Variable
from npulab.compiler.ops.views import reshape
from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.compiler.parallel.plans import ParameterCut, Plan
from npulab.compiler.parallel.resharding import among
from npulab.simulator.errors import InputError, nearest_divisors
from npulab.simulator.units import ceil_div


def expert_plan(graph: Graph) -> Plan:
    """How the experts' stacked matrices are cut over `ep`."""
    stacks = (node.inputs[1].op for node in graph.nodes if isinstance(node.op, ExpertMatMul))
    return {stack.name: ParameterCut(Shard(0)) for stack in stacks if isinstance(stack, Constant | Variable)}


def split_experts(graph: Graph, mesh: Mesh, *, is_even: bool, shares_tokens: bool = False) -> Graph:
    """The forward graph of one rank. Its buffers have room for any routing, unless that `is_even`."""
    if mesh.ep == 1:
        return graph
    _require_experts(graph, mesh.ep)
    stacks, own = expert_plan(graph), _OwnExperts(mesh, is_even)
    values: dict[Value, Value] = {}
    nodes: dict[Node, Node] = {}
    combining: dict[Node, Callable[..., Node]] = {}
    for node in graph.nodes:
        inputs, after = [values[value] for value in node.inputs], [nodes[earlier] for earlier in node.after]
        outputs: Sequence[Value] = ()
        with origin(node.origin):
            match op := node.op:
                case Constant(weight, name) if name in stacks:
                    made = replace(op, weight=OwnShard(mesh.ep).of_weight(weight, own.position)).node(after=after)
                case Variable(initial, name) if name in stacks:
                    made = replace(op, initial=OwnShard(mesh.ep).of_weight(initial, own.position)).node(after=after)
                case MoePermute(experts) if shares_tokens:
                    made, combining[node] = own.selected(experts, *inputs), own.summed
                case MoePermute():
                    made = node.with_inputs(inputs, after)
                    outputs, combining[node] = own.dispatched(made)
                case MoeUnpermute():
                    made = combining[node.inputs[1].node](node, *inputs)
                case _ if any(new.type != old.type for new, old in zip(inputs, node.inputs, strict=True)):
                    made = op.node(*inputs, after=after)
                case _:
                    made = node.with_inputs(inputs, after)
        nodes[node] = made
        values.update(zip(node.outputs, outputs or made.outputs, strict=True))
    results = {name: values[value] for name, value in graph.outputs.items()}
    effects = tuple(nodes[node] for node in graph.effects)
    return Graph(tuple(values[value] for value in graph.inputs), results, effects, graph.name)


@dataclass(frozen=True)
class _OwnExperts:
    """Makes the nodes that bring a rank's experts their rows, and that take the results away."""

    mesh: Mesh
    is_even: bool

    @property
    def position(self) -> Position:
        return Position(self.mesh.stride(Axis.EP), self.mesh.ep)

    @property
    def _among(self) -> dict[str, Any]:
        return among(self.mesh, Axis.EP)

    def dispatched(self, permute: Node) -> tuple[Sequence[Value], Callable[..., Node]]:
        """What stands for the outputs of `permute` once the ranks have exchanged its copies, and the way back."""
        (copies, rows, sent), ranks, named = permute.outputs, self.mesh.ep, permute.origin.derived
        room = copies.shape[0] if self.is_even else ranks * self._most_rows(sent.type.size, rows)
        with origin(named("exchange counts")):
            received = AllToAll(**self._among)(sent)
        with origin(named("dispatch")):
            copies = AllToAllV(rows=room, **self._among)(copies, sent, received)
        if received.type.size > ranks:
            with origin(named("regroup")):
                copies = MoeRegroup(ranks)(copies, received)
        with origin(named("own counts")):
            counts = ReduceSum(axes=(0,), keepdims=False)(reshape(received, (ranks, received.type.size // ranks)))
        return (copies, rows, counts), partial(self._combined, sent, received)

    def _combined(self, sent: Value, received: Value, unpermute: Node, results: Value, *choices: Value) -> Node:
        if received.type.size > self.mesh.ep:
            with origin(unpermute.origin.derived("regroup")):
                results = MoeRegroup(self.mesh.ep, back=True)(results, received)
        with origin(unpermute.origin.derived("combine")):
            results = AllToAllV(rows=choices[0].type.size, **self._among)(results, received, sent)
        return unpermute.op.node(results, *choices)

    def selected(self, experts: int, tokens: Value, choices: Value) -> Node:
        ranks = self.mesh.ep
        room = ceil_div(choices.type.size, ranks) if self.is_even else self._most_rows(experts, choices)
        return MoePermuteOwn(experts // ranks, room).node(tokens, choices, Constant(self.position.weight)())

    def summed(self, unpermute: Node, *inputs: Value) -> Node:
        own = unpermute.op(*inputs)
        with origin(unpermute.origin.derived("all-reduce")):
            return AllReduce(**self._among).node(own)

    def _most_rows(self, experts: int, choices: Value) -> int:
        """The most copies of one rank's tokens that go to one rank. A token chooses no expert twice."""
        tokens, top_k = choices.shape
        return tokens * min(top_k, experts // self.mesh.ep)


def _require_experts(graph: Graph, ranks: int) -> None:
    experts = math.gcd(*(node.op.experts for node in graph.nodes if isinstance(node.op, MoePermute)))
    if not experts:
        raise InputError(f"--ep shares out a language model's experts, and {graph.name!r} has none; drop it")
    if experts % ranks:
        advice = " or ".join(map(str, nearest_divisors(ranks, experts)))
        raise InputError(f"--ep {ranks} does not divide a layer's {experts} experts; try --ep {advice}")
