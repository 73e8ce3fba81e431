"""The few values that a timing-only run works out, so that counters and conditions can still steer it."""

from collections.abc import Callable

import numpy as np

from npulab.simulator.engine.sites import Compute
from npulab.simulator.errors import InputError
from npulab.simulator.program import tasks as t
from npulab.simulator.program.tensors import SMALL_BYTES, Array


class SmallValues:
    """A tensor is known if it is small, and so is all that it was computed from."""

    def __init__(self, kernels: Callable[[t.Kernel], Compute]) -> None:
        self._kernels = kernels
        self._known: dict[tuple[int, str], tuple[int, Array]] = {}
        """By region and name: a tensor's offset and bytes."""

    def put(self, operand: t.Operand, values: Array | None) -> None:
        if values is None or operand.type.nbytes > SMALL_BYTES:
            self._known.pop((operand.region, operand.tensor), None)
        else:
            stored = np.empty(operand.type.shape, operand.type.dtype)
            np.copyto(stored, values, casting="unsafe")
            self._known[operand.region, operand.tensor] = operand.offset, stored.reshape(-1).view(np.uint8)

    def get(self, operand: t.Operand) -> Array | None:
        if operand.parts or not (found := self._known.get((operand.region, operand.tensor))):
            return None
        start = operand.offset - found[0]
        return found[1][start : start + operand.type.nbytes].view(operand.type.dtype).reshape(operand.type.shape)

    def follow(self, task: t.DataTask | t.Label, step: int) -> None:
        results = (
            list(map(self.get, task.reads)) if isinstance(task, t.CopyTask | t.Label) else self._results(task, step)
        )
        for position, operand in enumerate(task.writes):
            self.put(operand, results[position] if results else None)

    def _results(self, task: t.DataTask, step: int) -> list[Array]:
        operands = [values for values in map(self.get, task.reads) if values is not None]
        if len(operands) < len(task.reads) or any(operand.type.nbytes > SMALL_BYTES for operand in task.writes):
            return []
        match task:
            case t.Memset():
                return [np.zeros(()) for _ in task.writes]
            case t.Kernel():
                try:
                    return list(self._kernels(task)(operands, step))
                except InputError:  # such as a custom op that is not loaded, which a timing-only run does not need
                    return []
        return []
