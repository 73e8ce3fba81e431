"""A chip's overflow flag, and the record of values that a 16-bit type has lost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from npulab.simulator.program.tensors import Array, is_float


class Overflow(TypedDict):
    """Values that became infinite in `dtype` or, if `magnitude` is below 1, a whole tensor too small for it."""

    tensor: str
    nodes: list[str]
    """The user's nodes that make it, or that read it narrow."""
    dtype: str
    count: int
    magnitude: float
    """The largest of those values, in float32."""
    constant: bool


def overflow_of(
    tensor: str, nodes: Sequence[str], dtype: np.dtype[Any], count: int, magnitude: float, *, constant: bool = False
) -> Overflow:
    return Overflow(
        tensor=tensor, nodes=list(nodes), dtype=dtype.name, count=count, magnitude=magnitude, constant=constant
    )


@dataclass
class OverflowFlag:
    is_raised: bool | None = None
    """The flag's state. It is None until first cleared, so that results are scanned only for those who ask."""

    def clear(self) -> None:
        self.is_raised = False

    def watch(self, results: Iterable[Array]) -> None:
        if self.is_raised is False:
            self.is_raised = any(is_float(result.dtype) and not np.isfinite(result).all() for result in results)
