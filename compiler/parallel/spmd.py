"""The mesh pass: from the graph of a whole model, the one graph that all ranks along an axis run.

Some sources are placed by a plan. Each node in turn takes the way of its rule that needs the least communication, and
the `resharding` of its inputs supplies that. The pass knows nothing of models or of gradients.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from npulab.compiler.graph import Graph, Node, Op, Value, origin
from npulab.compiler.graph.placements import PARTIAL, WHOLE, Placement, Shard, flattened, local_shape
from npulab.compiler.graph.sharding import LocalPart, Way
from npulab.compiler.ops.arithmetic import Add
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.resharding import OwnShard
from npulab.compiler.ops.storage import Constant, Input, Variable
from npulab.compiler.ops.views import Identity
from npulab.compiler.parallel.hints import corresponding_shards, wanted_placements
from npulab.compiler.parallel.mesh import Axis, Mesh
from npulab.compiler.parallel.resharding import ALL_REDUCE_COST, PlacedValue, Resharder
from npulab.compiler.parallel.tensors import OWN_RULES, Rules, Tensors
from npulab.simulator.errors import InputError


class Partitioned(NamedTuple):
    graph: Graph
    """It takes whole inputs and gives whole outputs. It need not reach the results."""
    results: Mapping[str, PlacedValue]


def partition(
    graph: Graph,
    mesh: Mesh,
    axis: Axis,
    placed: Mapping[Value, Shard],
    results: Mapping[str, PlacedValue] = MappingProxyType({}),
    sequence: Mapping[Value, Shard] = MappingProxyType({}),
    rules: Rules = OWN_RULES,
) -> Partitioned:
    """The graph of a rank that holds only its shard of the `placed` constants, variables and inputs.

    `results` are further values to give, each as a shard, or as `PARTIAL` if that or the whole will do. `sequence` has
    shards of some values along which partial sums are scattered, and not summed on every rank.
    """
    reaching = replace(graph, effects=(*graph.effects, *(each.value.node for each in results.values())))
    tensors = Tensors(reaching, mesh.size(axis), rules)
    along = corresponding_shards(tensors, {tensors.of[each]: cut.flat(each.shape) for each, cut in sequence.items()})
    wanted = wanted_placements(tensors, {value: flattened(how, value.shape) for value, how in results.values()})
    held = Resharder(tensors, mesh, axis, along)
    chooser, due = _Chooser(tensors, held, placed, wanted, along), dict[Node, list[str]]()
    for name, result in results.items():
        due.setdefault(result.value.node, []).append(name)
    local: dict[Node, Node] = {}
    given: dict[str, PlacedValue] = {}
    for node in tensors.nodes:
        after = [local[earlier] for earlier in node.after]
        if shard := next(filter(None, map(placed.get, node.outputs)), None):
            local[node] = _source(node, shard, held, after)
        else:
            local[node] = _local(node, chooser.best_way(node), rules, held, after)
        given |= {name: _result(results[name], held) for name in due.get(node, ())}  # at once, while others work on
    outputs = {name: held.read(value, WHOLE, value.node) for name, value in graph.outputs.items()}
    inputs, effects = (local[value.node].output for value in graph.inputs), map(local.__getitem__, graph.effects)
    own = Graph(tuple(inputs), outputs, tuple(effects), graph.name)
    return Partitioned(own, {name: given[name] for name in results})


class _Cost(NamedTuple):
    """What is held against a way, gravest first."""

    moved_parameters: int
    unwanted_outputs: int
    nbytes: float
    idle_kernels: int


class _Chooser:
    """Chooses each node's way, once its inputs have been placed. All its placements are flat."""

    def __init__(
        self,
        tensors: Tensors,
        held: Resharder,
        placed: Mapping[Value, Shard],
        wanted: Mapping[Value, Placement],
        sequence: Mapping[Value, Shard],
    ) -> None:
        self._tensors, self._held, self._wanted, self._sequence = tensors, held, wanted, sequence
        self._parameters = {value for value in placed if not isinstance(value.op, Input)}
        """The placed ones, and what follows from them alone, such as their transposes."""
        for node in tensors.nodes:
            read = {tensors.of[value] for value in node.inputs}
            if not self._parameters.isdisjoint(read) and all(each in self._parameters or each.weight for each in read):
                self._parameters.update(node.outputs)

    def best_way(self, node: Node) -> Way:
        if ways := [way for way in self._ways(node) if self._keeps_pinned(node, way)]:
            return min(ways, key=lambda way: self._cost(node, way)) if len(ways) > 1 else ways[0]
        raise InputError(f"node {node.name!r} ({node.op.type_name}) changes a sharded variable, and needs it whole")

    def _ways(self, node: Node) -> Iterator[Way]:
        """Those that some operand suggests, and the one on whole operands. Of equal ones, the first is best."""
        if self._tensors.rules.must_cut(node):
            yield from self._tensors.cuts(node, self._sequence.get)
            return
        partial = [at for at, value in enumerate(node.inputs) if self._held.placement(value) is PARTIAL]
        for way in self._tensors.rule(node).on_partial_sums(node) if partial else ():
            passing = [node.inputs[at] for at in partial if way.inputs[at] is PARTIAL]
            if passing and all(map(self._may_stay_partial, passing)):
                yield way
        yield from self._tensors.cuts(node, self._suggested)
        yield Way((WHOLE,) * len(node.inputs), (WHOLE,) * len(node.outputs))

    def _suggested(self, tensor: Value) -> Placement | None:
        lies = self._held.placement(tensor)
        if lies is PARTIAL or (not lies and self._tensors.rules.cuts_sequence):
            return self._sequence.get(tensor)
        return lies or self._wanted.get(tensor)

    def _may_stay_partial(self, value: Value) -> bool:
        """Two readers that each passed it on would have it summed twice."""
        readers = self._tensors.readers[self._tensors.of[value]]
        return len({reader.phase for reader in readers}) == len(readers)

    def _keeps_pinned(self, node: Node, way: Way) -> bool:
        return not any(self._moves(node.inputs[at], way.inputs[at]) for at in self._tensors.rule(node).pinned)

    def _moves(self, value: Value, placement: Placement) -> bool:
        return self._held.placement(value) != flattened(placement, value.shape)

    def _cost(self, node: Node, way: Way) -> _Cost:
        inputs, outputs = zip(node.inputs, way.inputs, strict=True), list(zip(node.outputs, way.outputs, strict=True))
        moved = [(value, placement) for value, placement in inputs if self._moves(value, placement)]
        sent = sum(self._held.cost(value, placement, node) for value, placement in moved)
        owed = sum(self._cost_of_summing(value) for value, placement in outputs if placement is PARTIAL)
        return _Cost(
            moved_parameters=sum(self._tensors.of[value] in self._parameters for value, _ in moved),
            unwanted_outputs=sum(not self._is_as_wanted(value, placement) for value, placement in outputs),
            nbytes=sent + owed,
            idle_kernels=0 if self._feeds_a_sum(node) else sum(placement is PARTIAL for _, placement in moved),
        )

    def _is_as_wanted(self, value: Value, placement: Placement) -> bool:
        return self._wanted.get(value, PARTIAL) in (PARTIAL, flattened(placement, value.shape))

    def _cost_of_summing(self, value: Value) -> float:
        if self._wanted.get(value) is PARTIAL:
            return 0
        return value.type.nbytes * (1 if value in self._sequence else ALL_REDUCE_COST)

    def _feeds_a_sum(self, node: Node) -> bool:
        """A chain of sums needs one all-reduce, if its first terms are made partial to join the later ones."""
        readers = [reader for value in node.outputs for reader in self._tensors.readers[value]]
        return len(readers) == 1 and isinstance(readers[0].op, Add)


def _source(node: Node, shard: Shard, held: Resharder, after: list[Node]) -> Node:
    """A placed source. A rank is fed whole inputs, and takes its shard of them."""
    cut = OwnShard(held.position.ranks, shard.dim, shard.blocks)
    match op := node.op:
        case Variable(initial):
            op = replace(op, initial=cut.of_weight(initial, held.position))
        case Constant(weight):
            op = replace(op, weight=cut.of_weight(weight, held.position))
    with origin(node.origin):
        made = op.node(after=after)
    with origin(node.origin.derived("own shard")):
        own = cut(made.output, held.own_position()) if isinstance(op, Input) else made.output
    held.hold(node.output, own, shard)
    return made


def _local(node: Node, way: Way, rules: Rules, held: Resharder, after: list[Node]) -> Node:
    """The node that does the rank's part of `node`."""
    ranks = held.position.ranks
    inputs = [held.read(value, placement, node) for value, placement in zip(node.inputs, way.inputs, strict=True)]
    outputs = list(zip(node.outputs, way.outputs, strict=True))
    types = [value.type.with_shape(local_shape(value.shape, placement, ranks)) for value, placement in outputs]
    with origin(node.origin.derived("part")):
        if way.label:
            part = LocalPart(node, way.label, ranks, inputs, types[0].shape, held.own_position, held.gathered)
            made = rules.local(part)
        else:
            made = _replicated(node, held)
    results: Sequence[Value]
    with origin(node.origin):
        if isinstance(made, Op):
            results = (last := Node(made, tuple(inputs), types, node.absent, tuple(after))).outputs
        elif isinstance(made, Node):
            results = (last := made.with_inputs(made.inputs, after, node.origin)).outputs
        else:
            results = [Identity()(own, after=after) for own in made] if after else made
            last = results[-1].node
    for (value, placement), own in zip(outputs, results, strict=False):
        held.hold(value, own, placement)
    return last


def _replicated(node: Node, held: Resharder) -> Op:
    """The op as every rank runs it alike, on whole operands or on partial sums."""
    if isinstance(op := node.op, Random):
        return replace(op, alike=(*op.alike, (held.position.stride, held.position.ranks)))
    if _draws_in_bodies(op):
        raise InputError(f"node {node.name!r} draws random numbers in a branch or loop, so its model cannot be split")
    return op


def _draws_in_bodies(op: Op) -> bool:
    inside = (node.op for body in op.subgraphs.values() for node in body.nodes)
    return any(isinstance(each, Random) or _draws_in_bodies(each) for each in inside)


def _result(wanted: PlacedValue, held: Resharder) -> PlacedValue:
    value, placement = wanted
    placement = WHOLE if placement is PARTIAL and held.placement(value) is not PARTIAL else placement
    return PlacedValue(held.read(value, placement, value.node), placement)
