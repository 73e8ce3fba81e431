"""Attention that the `Attention` op cannot express. Its ops run as they are in one kernel, which has no gradient."""

from collections.abc import Callable

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.arithmetic import Div, Expand, Mul
from npulab.compiler.ops.fused import FusedAttention, as_kernel, is_elementwise, operands_of
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.views import View
from npulab.compiler.passes.fusion.attention import is_product, is_row_softmax
from npulab.compiler.passes.fusion.regions import grow
from npulab.compiler.passes.rewrite import Uses, fuse
from npulab.simulator.program.tensors import is_float

_MAX_MOVES = 8


def fuse_odd_attention(graph: Graph) -> tuple[Graph, int]:
    uses = Uses(graph)

    def attention(value: Value) -> Value | None:
        match value:
            case Value(Transpose(), [Value(View(), [context]) as by_head]):
                return _attention(context, {value.node, by_head.node}, uses)
            case Value(Transpose(), [context]):  # the heads go back side by side
                return _attention(context, {value.node}, uses)
        return _attention(value, set(), uses)

    return fuse(uses, attention)


def _attention(context: Value, region: set[Node], uses: Uses) -> Value | None:
    match context:
        case Value(MatMul(transA=False), [weights, v]) if is_product(context):
            region.add(context.node)
        case _:
            return None
    if not (softmax := _reach(weights, is_row_softmax, region, uses)):
        return None
    scores = _reach(softmax.inputs[0], is_product, region, uses)
    if not scores or v.node in region:
        return None
    if scores.shape[-2:] != weights.shape[-2:] or softmax.shape[-1] != weights.shape[-1]:
        return None
    operands = [_before_moves(operand, region, uses) for operand in (*scores.inputs, v)]
    masks = [each for each in operands_of(region) if each not in operands and is_float(each.dtype) and not each.weight]
    return as_kernel(FusedAttention, region, first=[*operands, *masks])


def _reach(start: Value, is_goal: Callable[[Value], bool], region: set[Node], uses: Uses) -> Value | None:
    """Go back through scales and masks to a goal of the same size, adding all that to `region`."""

    def admits(node: Node) -> bool:
        return (is_elementwise(node) or isinstance(node.op, View)) and node.output.type.size == start.type.size

    between = grow(region, [start], admits, uses) - region
    region |= between
    for value in operands_of(between) or [start]:
        if is_goal(value) and value.type.size == start.type.size and uses.serves_only(value.node, region):
            region.add(value.node)
            return value
    return None


def _before_moves(operand: Value, region: set[Node], uses: Uses) -> Value:
    """Go back through what the kernel does as it loads: splitting, moving and repeating heads, and scaling."""
    value, passed = operand, set[Node]()
    for _ in range(_MAX_MOVES):
        match value:
            case Value(View() | Transpose() | Expand(), [x]):
                pass
            case Value(Mul() | Div(), [x, factor]) if factor.type.size == 1:
                pass
            case Value(Mul(), [factor, x]) if factor.type.size == 1:
                pass
            case _:
                break
        readers = uses.graph.readers[value]
        if len(readers) > 1 or uses.is_wanted(value.node) or not uses.is_movable(value.node):
            break
        passed.add(value.node)
        if not isinstance(value.op, View):  # a view with nothing behind it stays outside, where it costs nothing
            region |= passed
            operand = x
        value = x
    return operand
