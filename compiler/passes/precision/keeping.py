"""Finds the nodes that `--keep-dtype` names."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Sequence

from npulab.compiler.graph import Graph, Node
from npulab.simulator.errors import InputError, some

BY_OP_TYPE = "OpType::"
"""Starts an entry that names every node of one op type."""


def kept_nodes(graph: Graph, patterns: Sequence[str]) -> set[Node]:
    """A fused kernel is kept if any of the user's nodes in it is."""
    names = node_names([graph])
    require_nodes(patterns, names)
    kept = {name for pattern in patterns for name in matching(pattern, names)}
    return {node for node in graph.nodes if not kept.isdisjoint(node.origin.nodes)}


def patterns_for_part(part: Graph, patterns: Sequence[str]) -> tuple[str, ...]:
    """Those that match there. The others are for the rest of the model."""
    names = node_names([part]) if patterns else ()
    return tuple(pattern for pattern in patterns if matching(pattern, names))


def node_names(graphs: Iterable[Graph]) -> Collection[str]:
    nested = (each for graph in graphs for each in (graph, *(inner.graph for inner in graph.subgraphs.values())))
    return dict.fromkeys(name for graph in nested for node in graph.nodes for name in node.origin.nodes)


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """A node's own name means that node alone, even if it holds brackets or stars."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def require_nodes(patterns: Sequence[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not matching(pattern, names):
            similar = difflib.get_close_matches(pattern, names)
            known = (
                f"similar names are {some(map(repr, similar))}" if similar else "`npulab inspect --tasks` lists them"
            )
            raise InputError(f"--keep-dtype {pattern!r} matches no node that is left after simplifying; {known}")
