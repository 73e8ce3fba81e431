"""What a subgraph takes from outside, and what it changes there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.graph.names import unique_names
from npulab.compiler.ops.storage import named_input
from npulab.compiler.ops.views import Identity, View
from npulab.compiler.passes.rewrite import rebuild


def with_parameters(body: Graph, outer: Mapping[Node, Value], parameters: Sequence[Value]) -> Graph:
    """`body` with an input for each of `parameters`, in place of the nodes that stand for those in `outer`."""
    names = unique_names(value.name for value in parameters)
    inputs = {value: named_input(name, value.type) for value, name in zip(parameters, names, strict=True)}

    def passed_in(node: Node, copy: Node) -> Node | Sequence[Value]:
        if node not in outer:
            return copy
        return Identity().node(inputs[outer[node]], after=copy.after) if copy.after else [inputs[outer[node]]]

    return replace(rebuild(replace(body, inputs=()), passed_in), inputs=tuple(inputs.values()))


def homes(graph: Graph) -> dict[Value, Value]:
    """For each value, the one in whose bytes it lies: back through views and updates."""
    home: dict[Value, Value] = {}
    for node in graph.nodes:
        home.update((value, value) for value in node.outputs)
        places = [0] if isinstance(node.op, View) else node.op.overwrites(node)
        home.update((value, home[node.inputs[at]]) for value, at in zip(node.outputs, places, strict=False))
    return home
