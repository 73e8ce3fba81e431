"""Which values are the same bytes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.views import View


@dataclass(frozen=True)
class Aliases:
    root: Mapping[Value, Value]
    """Back through views, to the tensor that was written."""
    owner: Mapping[Value, Value]
    """Back through in-place writes as well, to the value that the memory was set aside for."""
    version: Mapping[Value, int]
    """How many in-place writes lie between a value and its owner."""
    readers: Mapping[Value, list[Node]]
    """The nodes that read a root's bytes, once for each input."""


def find_aliases(graph: Graph) -> Aliases:
    root: dict[Value, Value] = {}
    owner: dict[Value, Value] = {}
    version: dict[Value, int] = {}
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, View):
            (viewed,), view = node.inputs, node.output
            root[view], owner[view], version[view] = root[viewed], owner[viewed], version[viewed]
            continue
        for value in node.inputs:
            readers[root[value]].append(node)
        for value in node.outputs:
            root[value], owner[value], version[value] = value, value, 0
        for value, position in zip(node.outputs, node.op.overwrites(node), strict=False):
            owner[value], version[value] = owner[node.inputs[position]], version[node.inputs[position]] + 1
    return Aliases(root, owner, version, {value: readers[value] for value in root.values()})
