"""Constants that a narrow type cannot hold. One that is cheap to read keeps its readers wide."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from npulab.compiler.graph import Graph, Node, Op, Value
from npulab.compiler.graph.op import Narrowing
from npulab.compiler.graph.weights import Fill
from npulab.compiler.ops.activations import Clip
from npulab.compiler.ops.arithmetic import Div
from npulab.compiler.ops.logic import Where
from npulab.compiler.ops.movement import Pad
from npulab.compiler.ops.precision import MASKED, beyond_range, is_mask
from npulab.compiler.ops.storage import Variable
from npulab.compiler.ops.views import View
from npulab.compiler.passes.constants import small_weight
from npulab.compiler.passes.precision.ports import WIDE, Float, narrowable_inputs, ops_in
from npulab.simulator.program.tensors import Array
from npulab.simulator.program.work import OpClass

_RESCALING = (OpClass.NORM, OpClass.SOFTMAX, OpClass.ATTENTION)


def out_of_range_nodes(graph: Graph, dtype: Float, masks: Collection[Value]) -> set[Node]:
    """The nodes that read such constants, and then their results, until an op may bring those into range."""
    nodes: set[Node] = set()
    extreme: set[Value] = set()
    for node in graph.nodes:
        ops = ops_in(node)
        divides, is_layer = any(isinstance(op, Div) for op in ops), node.op.narrowing() is Narrowing.GAINS
        # Among a layer's many weights, some always round to zero.
        each = divides or not (is_layer or node.op.op_class is OpClass.NORM)
        holds_one = not isinstance(node.op, View) and any(
            beyond_range(values, dtype, each=each) for values in _constants(node, ops, dtype, masks)
        )
        if holds_one or not extreme.isdisjoint(node.inputs):
            nodes.add(node)
            if not (divides or node.op.op_class in _RESCALING or (is_layer and not holds_one)):
                extreme.update(value for value in node.outputs if value.dtype == WIDE and value not in masks)
    return nodes


def _constants(node: Node, ops: Sequence[Op], dtype: Float, masks: Collection[Value]) -> Iterator[Array]:
    """A node's small constant operands apart from masks, and the attributes that become elements of its result."""
    for value in (node.inputs[position] for position in narrowable_inputs(node)):
        if (values := _elements(value)) is None or not values.size:
            continue
        is_offset = not any(isinstance(op, Where) for op in ops) and MASKED < values.min() == values.max()
        if is_offset or not (value in masks and is_mask(values, dtype)):
            yield values
    for op in ops if node.outputs and node.output.dtype == WIDE else ():
        if isinstance(op, Pad):
            yield np.array(op.constant_value, WIDE)
        elif isinstance(op, Clip):
            yield np.array([max(op.min or 0, 0), min(op.max or 0, 0)], WIDE)


def _elements(value: Value) -> Array | None:
    while isinstance(value.op, View) and not value.weight:
        (value,) = value.inputs
    weight = value.op.initial if isinstance(value.op, Variable) else value.weight
    if weight and isinstance(weight.source, Fill):
        return np.frombuffer(weight.source.element, weight.type.dtype)
    return small_weight(weight) if weight else None
