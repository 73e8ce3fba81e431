"""Makes a graph take its inputs from the queue that the host feeds."""

from dataclasses import replace

from npulab.compiler.graph import Graph, Origin, origin
from npulab.compiler.ops.storage import GetNext, Input
from npulab.compiler.passes.rewrite import rebuild


def fed_by_queue(graph: Graph, name: str = "get next") -> Graph:
    inputs = []
    for value in graph.inputs:
        with origin(value.node.origin):
            inputs.append(Input(value.type)())
    with origin(Origin(name, tuple(f"{value.name}/batch" for value in inputs))):
        batch = GetNext().node(*inputs)
    taken = {value.node: [output] for value, output in zip(graph.inputs, batch.outputs, strict=True)}
    fed = rebuild(graph, lambda node, copy: taken.get(node, copy))
    return replace(fed, inputs=tuple(inputs), effects=(batch, *fed.effects))
