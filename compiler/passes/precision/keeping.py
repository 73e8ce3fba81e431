"""Finds the nodes that a precision mode leaves as they are: those that `--keep-dtype` names, and the exact ones."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from npulab.compiler.graph import Graph, Node
from npulab.compiler.options import BuildOptions, Precision
from npulab.compiler.passes.precision.exact import exact_nodes, graph_flows
from npulab.compiler.passes.precision.op_types import op_types_named
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.tensors import is_float

BY_OP_TYPE = "optype::"
"""Starts an entry that names every node of one op type, in any letter case. A model need not have any."""


@dataclass(frozen=True)
class DtypePolicy:
    precision: Precision
    kept: frozenset[str] = frozenset()
    """The user's nodes that `precision` leaves as they are."""
    kept_types: frozenset[str] = frozenset()
    """The op types that are kept. They match a fused kernel too, such as a LayerNorm that the model spells out."""
    exact: frozenset[str] = frozenset()
    """The user's nodes that work on shapes, indices and counts. They stay wide too, but may fuse with each other."""

    def keeps(self, node: Node) -> bool:
        """Whether the keep-list names the node. A fused kernel is kept if any of the user's nodes in it is."""
        return not self.kept.isdisjoint(node.origin.nodes) or node.op.type_name.lower() in self.kept_types

    def is_exact(self, node: Node) -> bool:
        return not self.exact.isdisjoint(node.origin.nodes)


def dtype_policy(graph: Graph, precision: Precision, entries: Sequence[str], exact: Iterable[str] = ()) -> DtypePolicy:
    """The policy for a graph. If that is a part, `exact` has the nodes that only the whole model shows to be so."""
    if precision is Precision.FP32:
        _require_wide(graph)
        precision = Precision.KEEP
    if precision is Precision.KEEP and not entries:
        return DtypePolicy(precision)
    names = node_names([graph])
    by_name = (name for entry in entries for name in matching(entry, names))
    types = frozenset(_op_types(entries))
    typed = (node for node in graph.nodes if node.origin.op_type.lower() in types)
    by_type = (name for node in typed for name in node.origin.nodes)
    unrounded = () if precision is Precision.KEEP else (*exact_nodes(list(graph_flows(graph))), *exact)
    return DtypePolicy(precision, frozenset((*by_name, *by_type)), types, frozenset(unrounded))


def _require_wide(graph: Graph) -> None:
    if narrow := next((value for value in graph.readers if is_float(value.dtype) and value.dtype.itemsize < 4), None):
        raise InputError(
            f"--precision fp32 widens only a language model's checkpoint, and this model holds {narrow.name!r} as "
            f"{narrow.type}; export it in float32"
        )


def marked_by_op_type(graph: Graph, entries: Sequence[str]) -> Graph:
    """Each node that an entry keeps by its op type also stands for that entry, so that a fusion does not hide it."""
    marks = {op_type: entry for entry in entries for op_type in _op_types([entry])}

    def mark(node: Node, copy: Node) -> Node:
        entry = marks.get(node.origin.op_type.lower())
        return copy.with_origin(replace(node.origin, nodes=(*node.origin.nodes, entry))) if entry else copy

    return rebuild(graph, mark) if marks else graph


def _op_types(entries: Sequence[str]) -> list[str]:
    named = (entry[len(BY_OP_TYPE) :] for entry in entries if entry.lower().startswith(BY_OP_TYPE))
    return [op_type for name in named for op_type in op_types_named(name)]


def node_names(graphs: Iterable[Graph]) -> Collection[str]:
    """The names of the user's nodes in `graphs`, and in their branches and loops."""
    nested = (each for graph in graphs for each in (graph, *(inner.graph for inner in graph.subgraphs.values())))
    return dict.fromkeys(name for graph in nested for node in graph.nodes for name in node.origin.nodes)


def options_by_graph(
    graphs: Collection[Graph], options: BuildOptions, also: Sequence[str] = ()
) -> dict[Graph, BuildOptions]:
    """A `keep_dtype` pattern need only match on some rank. Each graph keeps those that it has, of these and `also`."""
    if not (patterns := (*options.keep_dtype, *also)):
        return dict.fromkeys(graphs, options)
    require_nodes(options.keep_dtype, node_names(graphs))
    names = {graph: node_names([graph]) for graph in graphs}
    return {
        graph: replace(options, keep_dtype=tuple(pattern for pattern in patterns if applies(pattern, names[graph])))
        for graph in graphs
    }


def applies(entry: str, names: Collection[str]) -> bool:
    return entry.lower().startswith(BY_OP_TYPE) or bool(matching(entry, names))


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The names that `pattern` matches. A node's own name means it alone, even if it holds brackets or stars."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def require_nodes(entries: Sequence[str], names: Collection[str]) -> None:
    _op_types(entries)
    for entry in entries:
        if not applies(entry, names):
            near = [name for name in names if name.lower() == entry.lower()] or get_close_matches(entry, names)
            advice = f"similar names are {some(map(repr, near))}" if near else "`npulab inspect --tasks` lists them"
            raise InputError(f"--keep-dtype {entry!r} matches no node; {advice}")
