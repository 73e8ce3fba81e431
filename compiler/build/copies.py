"""Inserts a copy wherever one buffer cannot meet two demands."""

from dataclasses import replace

from npulab.compiler.build.aliases import Aliases, find_aliases
from npulab.compiler.graph import Graph, Node, Origin, Value, origin
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.storage import Copy, Source, Variable
from npulab.compiler.ops.training import Assignment
from npulab.compiler.passes.rewrite import rebuild


def isolate_writers(graph: Graph) -> Graph:
    """An op may overwrite only what nobody else reads, and a collective needs memory that can be moved to P2P."""
    aliases = find_aliases(graph)
    returned = {aliases.root[value] for value in graph.outputs.values()}
    # In-place results whose memory cannot move: it is a variable's, or has its place in a contiguous group.
    updated: set[Value] = set()
    grouped: set[Value] = set()

    def needs_copy(node: Node, position: int, overwritten: bool) -> bool:
        root = aliases.root[node.inputs[position]]
        if isinstance(root.op, Variable) or root in updated:
            return not isinstance(node.op, Assignment)  # an update is meant to be seen
        is_wanted = len(aliases.readers[root]) > 1 or root in returned
        return isinstance(root.op, Source) or (overwritten and is_wanted) or (is_group(node) and root in grouped)

    def isolate(node: Node, copy: Node) -> Node:
        overwritten = dict(zip(node.op.overwrites(node), node.outputs, strict=False))
        constrained = range(len(node.inputs)) if isinstance(node.op, Communication) else overwritten
        copied = {position for position in constrained if needs_copy(node, position, position in overwritten)}
        for position, result in overwritten.items():
            beneath = result if position in copied else aliases.root[node.inputs[position]]
            if isinstance(beneath.op, Variable) or beneath in updated:
                updated.add(result)
            if is_group(node) or beneath in grouped:
                grouped.add(result)
        if not copied:
            return copy
        inputs = [_copy(value, node) if position in copied else value for position, value in enumerate(copy.inputs)]
        return copy.with_inputs(inputs, copy.after)

    return rebuild(graph, isolate)


def is_group(node: Node) -> bool:
    """Whether its inputs must lie side by side, for one transfer to cover them all."""
    return isinstance(node.op, Communication) and len(node.inputs) > 1


def isolate_outputs(graph: Graph) -> Graph:
    """Kernels write each output straight into the caller's buffer, unless its bytes must be somewhere else."""
    aliases = find_aliases(graph)
    taken = shared_with_peers(graph, aliases)
    outputs = {}
    for name, value in graph.outputs.items():
        owner = aliases.owner[value]
        outputs[name] = value
        if isinstance(owner.op, Source) or owner in taken:
            with origin(Origin(f"{name}/copy", (name,), value.node.origin.nodes)):
                outputs[name] = Copy()(value)
        taken.add(owner)
    return replace(graph, outputs=outputs)


def shared_with_peers(graph: Graph, aliases: Aliases) -> set[Value]:
    """The owners that live in the P2P pool."""
    exchanges = (node for node in graph.nodes if isinstance(node.op, Communication))
    return {aliases.owner[value] for node in exchanges for value in (*node.inputs, *node.outputs)}


def _copy(value: Value, reader: Node) -> Value:
    with origin(Origin(f"{reader.name}/copy", (f"{value.name}/copy",), reader.origin.nodes)):
        return Copy()(value)
