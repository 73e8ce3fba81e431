"""The rotary position embedding of Llama and its kin."""

from npulab.compiler.graph import Graph, Value
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.arithmetic import Add, Mul
from npulab.compiler.ops.movement import Concat, Slice, Split, Transpose
from npulab.compiler.ops.rotary import RotaryMul
from npulab.compiler.ops.views import reshape
from npulab.compiler.passes.fusion.heads import HEADS_AND_SEQUENCE, transposed
from npulab.compiler.passes.fusion.matching import either_order
from npulab.compiler.passes.rewrite import Uses, fuse
from npulab.simulator.program.tensors import is_float


def fuse_rotary(graph: Graph) -> tuple[Graph, int]:
    graph, count = fuse(Uses(graph), _rotary)
    return (fuse(Uses(graph), _turn_before_moving_heads)[0] if count else graph), count


def _rotary(value: Value) -> Value | None:
    """`x * cos + concat(-x[half:], x[:half]) * sin`."""
    for straight, turned in either_order(value, Add):
        for halves, sin in either_order(turned, Mul):
            for x, cos in either_order(straight, Mul):
                if x.type == value.type and is_float(x.dtype) and _swaps_halves(halves, x):
                    return RotaryMul()(x, cos, sin)
    return None


def _turn_before_moving_heads(value: Value) -> Value | None:
    """The transpose then stands next to the attention, which can do it for nothing."""
    match value:
        case Value(RotaryMul(), [Value(Transpose(perm), [x]), *tables]) if perm == HEADS_AND_SEQUENCE:
            tables = [reshape(table, (1,) * (4 - table.type.rank) + table.shape) for table in tables]
            if all(1 in table.shape[1:3] for table in tables):
                return Transpose(perm)(RotaryMul()(x, *(transposed(table, perm) for table in tables)))
    return None


def _swaps_halves(value: Value, x: Value) -> bool:
    match value:
        case Value(Concat(axis), [Value(Neg(), [back]), front]) if axis in (-1, x.type.rank - 1):
            depth = x.shape[-1]
            halves = range(depth // 2), range(depth // 2, depth)
            return not depth % 2 and (_features(front, x), _features(back, x)) == halves
    return False


def _features(part: Value, x: Value) -> range | None:
    """The places along the last axis that `part` takes from `x`, if it takes all of the other axes."""
    if part.inputs != (x,) or part.shape[:-1] != x.shape[:-1]:
        return None
    match part.op:
        case Slice(steps=steps) if min(steps, default=1) > 0:
            return range(x.shape[-1])[part.op.index(x.shape)[-1]]
        case Split():
            start = sum(earlier.shape[-1] for earlier in part.node.outputs[: part.index])
            return range(start, start + part.shape[-1])
    return None
