"""A task's operands, read back from the text that the trace holds."""

import math
import re
from functools import cache
from typing import NamedTuple

from npulab.simulator.program.tensors import dtype_named

_TYPE = re.compile(r"(\w+)\[([0-9,]*)\](.*)")


class OperandType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    layout: str
    nbytes: int


@cache
def read_operand(text: str) -> OperandType:
    """From a type such as `f32[1,3]` or `f16[1,1,8,8,16] NC1HWC0 of [1,3,8,8]`. Other text is a `ValueError`."""
    if not (match := _TYPE.fullmatch(text)):
        raise ValueError(f"{text!r} is not the type of a tensor")
    dtype, sizes, blocked = match.groups()
    shape = tuple(int(size) for size in sizes.split(",") if size)
    return OperandType(dtype, shape, next(iter(blocked.split()), "ND"), math.prod(shape) * dtype_named(dtype).itemsize)
