"""The rotary position embedding of Llama and its kin."""

from npulab.compiler.graph import Value
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.arithmetic import Add, Mul
from npulab.compiler.ops.fused import FusedRotary, as_kernel
from npulab.compiler.ops.movement import Concat, Slice
from npulab.compiler.passes.fusion.matching import either_order


def fuse_rotary(value: Value) -> Value | None:
    """`x * cos + concat(-x[half:], x[:half]) * sin`."""
    for straight, turned in either_order(value, Add):
        for halves, _ in either_order(turned, Mul):
            match halves:
                case Value(
                    Concat(), [Value(Neg(), [Value(Slice(), [x]) as back]) as flip, Value(Slice(), [y]) as front]
                ):
                    if y is x and x.type == value.type and isinstance(straight.op, Mul) and x in straight.inputs:
                        parts = value, straight, turned, halves, flip, back, front
                        return as_kernel(FusedRotary, {part.node for part in parts}, first=[x])
    return None
