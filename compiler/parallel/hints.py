"""What the mesh pass knows ahead of a node, by which it chooses among the node's ways. All shards here are flat."""

from collections import deque
from collections.abc import Mapping

from npulab.compiler.graph import Value
from npulab.compiler.graph.placements import PARTIAL, Placement, Shard
from npulab.compiler.parallel.tensors import Tensors


def corresponding_shards(tensors: Tensors, given: Mapping[Value, Shard]) -> dict[Value, Shard]:
    """The shard of each tensor that goes with the `given` ones. From an input's sequence, it finds every other's."""
    found = dict(given)
    pending = deque(found)
    while pending:
        tensor = pending.popleft()
        for node in (tensor.node, *tensors.readers[tensor]):
            for way in tensors.cuts(node, {tensor: found[tensor]}.get):
                new = {other: shard for other, shard in tensors.shards_in(node, way).items() if other not in found}
                found |= new
                pending += new
    return found


def wanted_placements(tensors: Tensors, results: Mapping[Value, Placement]) -> dict[Value, Placement]:
    """The placements of `results`, carried back to the tensors that serve nothing else."""
    wanted = dict(results)
    for node in reversed(tensors.nodes):
        own = {value: wanted[value] for value in node.outputs if value in wanted}
        needs: dict[Value, Placement] = {}
        for way in tensors.cuts(node, own.get) if own else ():
            needs.update(tensors.shards_in(node, way))
        for group in tensors.rule(node).linear if PARTIAL in own.values() else ():
            needs.update((tensors.of[node.inputs[position]], PARTIAL) for position in group)
        wanted |= {
            tensor: placement
            for tensor, placement in needs.items()
            if tensor not in wanted and tensors.readers[tensor] == [node]
        }
    return wanted
