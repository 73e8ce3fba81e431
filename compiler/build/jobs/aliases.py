"""Which values are the same bytes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.movement import Split
from npulab.compiler.ops.views import View


@dataclass(frozen=True)
class Aliases:
    root: Mapping[Value, Value]
    """For each value, the tensor that was written or joined, back through views and taskless splits."""
    offset: Mapping[Value, int]
    """The offset at which each value starts in its root."""
    owner: Mapping[Value, Value]
    """For each value, the one that its memory was set aside for, back through in-place writes as well."""
    version: Mapping[Value, int]
    """How many in-place writes lie between a value and its owner."""
    readers: Mapping[Value, list[Node]]
    """The nodes that read a root's bytes, once for each input."""
    taskless: Collection[Node]
    """The concats and splits that only name bytes anew."""
    parts: Mapping[Value, Sequence[tuple[Value, int]]]
    """For the result of a taskless concat, the tensors that tasks write into it, with their offsets."""
    inside: Mapping[Value, tuple[Value, int]]
    """For an input of a taskless concat, the outermost result that holds it, and its offset there."""

    def is_joined(self, owner: Value) -> bool:
        return owner in self.parts or owner in self.inside


def find_aliases(graph: Graph, taskless: Collection[Node] = ()) -> Aliases:
    root: dict[Value, Value] = {}
    offset: dict[Value, int] = {}
    owner: dict[Value, Value] = {}
    version: dict[Value, int] = {}
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    joined: dict[Value, list[tuple[Value, int]]] = {}
    for node in graph.nodes:
        if isinstance(node.op, View) or (node in taskless and isinstance(node.op, Split)):
            (viewed,) = node.inputs
            for view, start in _in_a_row(node.outputs):
                root[view], owner[view], version[view] = root[viewed], owner[viewed], version[viewed]
                offset[view] = offset[viewed] + start
            continue
        for value in node.outputs:
            root[value], offset[value], owner[value], version[value] = value, 0, value, 0
        if node in taskless:
            joined[node.output] = _in_a_row([root[value] for value in node.inputs])
            continue
        for value in node.inputs:
            readers[root[value]].append(node)
        for value, position in zip(node.outputs, node.op.overwrites(node), strict=False):
            owner[value], version[value] = owner[node.inputs[position]], version[node.inputs[position]] + 1
    read = {value: readers[value] for value in root.values()}
    return Aliases(root, offset, owner, version, read, taskless, _written_parts(joined), _outermost(joined))


def _in_a_row(values: Sequence[Value]) -> list[tuple[Value, int]]:
    return list(zip(values, accumulate((value.type.nbytes for value in values), initial=0), strict=False))


def _written_parts(joined: Mapping[Value, Iterable[tuple[Value, int]]]) -> dict[Value, list[tuple[Value, int]]]:
    parts: dict[Value, list[tuple[Value, int]]] = {}
    for whole, direct in joined.items():
        parts[whole] = [(leaf, start + at) for part, start in direct for leaf, at in parts.get(part, [(part, 0)])]
    return parts


def _outermost(joined: dict[Value, list[tuple[Value, int]]]) -> dict[Value, tuple[Value, int]]:
    inside: dict[Value, tuple[Value, int]] = {}
    for whole in reversed(joined):
        outermost, base = inside.get(whole, (whole, 0))
        inside |= {part: (outermost, base + start) for part, start in joined[whole]}
    return inside
