"""Inserts a copy wherever one buffer cannot meet two demands."""

from dataclasses import replace

from npulab.compiler.build.aliases import Aliases, find_aliases
from npulab.compiler.graph import Graph, Node, Origin, Value, origin
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.storage import Copy, Source, Variable
from npulab.compiler.passes.rewrite import rebuild


def isolate_writers(graph: Graph) -> Graph:
    """An op may overwrite only what nobody else reads, and a collective needs memory that can be moved to P2P."""
    aliases = find_aliases(graph)
    returned = {aliases.root[value] for value in graph.outputs.values()}
    grouped: set[Value] = set()

    def needs_copy(node: Node, position: int, overwritten: bool) -> bool:
        root, owner = aliases.root[node.inputs[position]], aliases.owner[node.inputs[position]]
        if isinstance(owner.op, Variable) and not isinstance(node.op, Communication):
            return False  # an update is meant to be seen, and its readers are ordered before it
        if isinstance(owner.op, Source) or (overwritten and (len(aliases.readers[root]) > 1 or root in returned)):
            return True
        if isinstance(node.op, Communication) and len(node.inputs) > 1:
            if owner in grouped:
                return True
            grouped.add(owner)
        return False

    def isolate(node: Node, copy: Node) -> Node:
        overwritten = set(node.op.overwrites(node))
        constrained = range(len(node.inputs)) if isinstance(node.op, Communication) else sorted(overwritten)
        copied = {position for position in constrained if needs_copy(node, position, position in overwritten)}
        if not copied:
            return copy
        inputs = [_copy(value, node) if position in copied else value for position, value in enumerate(copy.inputs)]
        return copy.with_inputs(inputs, copy.after)

    return rebuild(graph, isolate)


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
