"""A chip's overflow flag."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npulab.simulator.tensors import Array, is_float


@dataclass
class OverflowFlag:
    is_raised: bool | None = None
    """None until it is first cleared, so that results are scanned only for those who ask."""

    def clear(self) -> None:
        self.is_raised = False

    def watch(self, results: Iterable[Array]) -> None:
        if self.is_raised is False:
            self.is_raised = any(is_float(result.dtype) and not np.isfinite(result).all() for result in results)
