"""How far a tensor is from its float32 counterpart."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npulab.compiler.ops.precision import MASKED
from npulab.simulator.program.tensors import Array, is_float

STILL_MASKED = -3e4


@dataclass(frozen=True)
class Deviation:
    error: float
    """The largest difference, over the largest expected magnitude. For integers, the share that differs."""
    overflows: int = 0
    """How many elements are infinite or NaN where the expected ones are not. If any is, the error is infinite."""
    largest: float = 0
    """The largest expected magnitude."""


def output_errors(found: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, float]:
    """The error of each output. It is 1 where the data has led to another shape, or another sequence length."""
    alike = {name for name in expected.keys() & found.keys() if found[name].shape == expected[name].shape}
    return {
        name: deviation(found[name], expected[name]).error if name in alike else 1.0 for name in {**expected, **found}
    }


def deviation(found: Array, expected: Array) -> Deviation:
    if not expected.size:
        return Deviation(0)
    if not is_float(expected.dtype) and expected.dtype.kind != "c":
        return Deviation(float(np.mean(found != expected)))
    wide = np.promote_types(expected.dtype, np.float32)
    found, expected = found.astype(wide, copy=False), expected.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        is_masked = (expected.real <= MASKED) & (found.real <= STILL_MASKED) & np.isfinite(found)
        compared = np.isfinite(expected) & ~is_masked
        largest = float(np.abs(expected).max(initial=0, where=compared))
        overflows = int(np.count_nonzero(compared & ~np.isfinite(found)))
        difference = float(np.abs(found - expected).max(initial=0, where=compared))
        # Where float32 itself is infinite, a finite result is no nearer than any other.
        unmatched = np.any(np.isinf(expected) & (found != expected) & ~is_masked)
    return Deviation(math.inf if overflows or unmatched else difference / (largest or 1), overflows, largest)
