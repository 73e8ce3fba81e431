"""Finds the float arithmetic that belongs to quantisation, which no precision mode narrows."""

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.views import View
from npulab.compiler.passes.precision.ports import WIDE, only_moves
from npulab.simulator.program.work import CUBE_CLASSES


def quantisation_nodes(graph: Graph) -> set[Node]:
    """The nodes that quantise, and those that read a scale or an integer product that has yet to be scaled.

    Such a product is far beyond float16's range, and its scale far below.
    """
    nodes: set[Node] = set()
    products: set[Value] = set()
    scales: set[Value] = set()
    for node in graph.nodes:
        floats = [value for value in node.inputs if value.dtype == WIDE and not value.weight]
        is_exact = isinstance(node.op, View | Cast) or only_moves(node)
        if not is_exact and any(map(_is_quantised, (*node.inputs, *node.outputs))):
            nodes.add(node)
            if node.op.op_class in CUBE_CLASSES:
                products.update(value for value in node.outputs if value.dtype == "int32")
            elif any(map(_is_quantised, node.outputs)):
                scales.update(value for value in node.outputs if value.dtype == WIDE)
        if not products.isdisjoint(node.inputs):
            nodes.add(node)
            products.update(value for value in node.outputs if is_exact or value.dtype == "int32")
        if not scales.isdisjoint(floats):
            nodes.add(node)
            if scales.issuperset(floats) and not any(map(_is_quantised, node.inputs)):
                scales.update(node.outputs)
    return nodes


def _is_quantised(value: Value) -> bool:
    return value.dtype.itemsize == 1 and value.dtype != bool
