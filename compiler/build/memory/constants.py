"""The weight buffer: which constants are stored, and where."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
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
    """For each constant, the first with the same values."""
    offsets: Mapping[Value, int]
    """Of those that are stored."""
    size: int


def store_constants(constants: Mapping[Value, Weight], *, compare: bool) -> WeightBuffer:
    """Large weights are told apart by their source, and read only to `compare` those of one type."""
    types = Counter(weight.type for weight in constants.values())
    first: dict[Hashable, Value] = {}
    keys = WeightKeys()
    stands_for = {}
    for constant, weight in constants.items():
        is_read = compare and types[weight.type] > 1 and weight.has_values
        stands_for[constant] = first.setdefault(
            (weight.type, _digest(weight) if is_read else keys.of(weight)), constant
        )
    stored: Sequence[Value] = list(first.values())
    offsets, size = lay_out_weights(value.type for value in stored)
    return WeightBuffer(stands_for, dict(zip(stored, offsets, strict=True)), size)


def lay_out_weights(types: Iterable[TensorType]) -> tuple[list[int], int]:
    """The first and last blocks stay empty, so that a kernel that overruns a weight is still inside."""
    *offsets, end = accumulate((round_up(type.nbytes, ALIGNMENT) for type in types), initial=ALIGNMENT)
    return offsets, end + ALIGNMENT if offsets else 0


def _digest(weight: Weight) -> str:
    return hashlib.sha256(weight.content()).hexdigest()
