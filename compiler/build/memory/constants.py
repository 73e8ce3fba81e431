"""The weight buffer: which constants are stored, and where."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

from npulab.compiler.graph import Value, Weight
from npulab.compiler.graph.weight_keys import WeightKeys
from npulab.simulator.engine.memory import ALIGNMENT
from npulab.simulator.program.tensors import TensorType
from npulab.simulator.units import round_up


@dataclass(frozen=True)
class WeightBuffer:
    stands_for: Mapping[Value, Value]
    """The first constant with the same values as each."""
    offsets: Mapping[Value, int]
    """The offset of each constant that is stored."""
    size: int


def store_constants(constants: Mapping[Value, Weight], *, compare: bool) -> WeightBuffer:
    """A buffer with equal constants stored once. Large ones are told apart by source, unless `compare` is set."""
    types = Counter(weight.type for weight in constants.values())
    first: dict[Hashable, Value] = {}
    keys = WeightKeys()
    stands_for = {}
    for constant, weight in constants.items():
        is_read = compare and types[weight.type] > 1 and weight.has_values and not weight.is_by_rank
        key = hashlib.sha256(weight.content()).hexdigest() if is_read else keys.of(weight)
        stands_for[constant] = first.setdefault((weight.type, key), constant)
    offsets, size = lay_out_weights(value.type for value in first.values())
    return WeightBuffer(stands_for, dict(zip(first.values(), offsets, strict=True)), size)


def lay_out_weights(types: Iterable[TensorType]) -> tuple[list[int], int]:
    """Each weight's offset, and the size in all. Both ends stay empty, so that a kernel's overrun stays inside."""
    *offsets, end = accumulate((round_up(type.nbytes, ALIGNMENT) for type in types), initial=ALIGNMENT)
    return offsets, end + ALIGNMENT if offsets else 0
