"""The device's Fuse, whose attribute is a graph."""

import onnx

from npulab.compiler.frontend.onnx.calls import ValuesByName, lookup
from npulab.compiler.frontend.onnx.control import ImportBody
from npulab.compiler.frontend.onnx.wiring import bodies, reads
from npulab.compiler.graph import Graph, ShapeError, Value
from npulab.compiler.ops.prefused import Fuse
from npulab.compiler.ops.storage import Constant, Input


def import_fuse(node: onnx.NodeProto, scope: ValuesByName, import_body: ImportBody) -> Value:
    """Import a Fuse. What its body reads from outside is passed in as its own inputs are."""
    if [attribute.name for attribute in node.attribute] != ["body"] or not bodies(node):
        raise ShapeError("it takes a graph as `body`, and no other attribute")
    (body,) = bodies(node)
    if len(body.input) != len(node.input) or not all(node.input):
        raise ShapeError(f"its body takes {len(body.input)} input(s), but is given {sum(map(bool, node.input))}")
    passed = {formal.name: actual for formal, actual in zip(body.input, node.input, strict=True)}
    sources = {name: name for name in reads(node)} | passed
    outer = {name: lookup(scope, source) for name, source in sources.items()}
    inner = {name: Constant(value.weight)() if value.weight else Input(value.type)() for name, value in outer.items()}
    results, effects = import_body(body, dict(inner))
    graph = Graph(tuple(inner.values()), {str(at): value for at, value in enumerate(results)}, tuple(effects))
    return Fuse(graph)(*outer.values())
