"""Finds the nodes that `--keep-dtype` names."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from npulab.compiler.graph import Graph, Node
from npulab.compiler.options import Precision
from npulab.simulator.errors import InputError, some

BY_OP_TYPE = "optype::"
"""Starts an entry that names every node of one op type, in any letter case. A model need not have any."""


@dataclass(frozen=True)
class DtypePolicy:
    precision: Precision
    kept: frozenset[str] = frozenset()
    """The user's nodes that `precision` leaves as they are."""

    def keeps(self, node: Node) -> bool:
        """A fused kernel is kept if any of the user's nodes in it is."""
        return not self.kept.isdisjoint(node.origin.nodes)


def dtype_policy(graph: Graph, precision: Precision, entries: Sequence[str]) -> DtypePolicy:
    if precision is Precision.KEEP or not entries:
        return DtypePolicy(precision)
    names = node_names([graph])
    by_name = (name for entry in entries for name in matching(entry, names))
    lower = {entry.lower() for entry in entries}
    typed = (node for node in graph.nodes if BY_OP_TYPE + node.origin.op_type.lower() in lower)
    by_type = (name for node in typed for name in node.origin.nodes)
    return DtypePolicy(precision, frozenset((*by_name, *by_type)))


def node_names(graphs: Iterable[Graph]) -> Collection[str]:
    return dict.fromkeys(name for node in _with_nested(graphs) for name in node.origin.nodes)


def _with_nested(graphs: Iterable[Graph]) -> Iterator[Node]:
    for graph in graphs:
        yield from graph.nodes
        for inner in graph.subgraphs.values():
            yield from inner.graph.nodes


def applies(entry: str, names: Collection[str]) -> bool:
    return entry.lower().startswith(BY_OP_TYPE) or bool(matching(entry, names))


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """A node's own name means that node alone, even if it holds brackets or stars."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def require_nodes(entries: Sequence[str], names: Collection[str]) -> None:
    for entry in entries:
        if not applies(entry, names):
            similar = [name for name in names if name.lower() == entry.lower()] or difflib.get_close_matches(
                entry, names
            )
            known = (
                f"similar names are {some(map(repr, similar))}" if similar else "`npulab inspect --tasks` lists them"
            )
            raise InputError(f"--keep-dtype {entry!r} matches no node that is left after simplifying; {known}")
