"""Groups gradients, in the order they become ready, into buckets that are each reduced by one collective."""

from collections.abc import Callable, Hashable

from npulab.compiler.graph import Origin, Value, origin
from npulab.compiler.ops.collectives import AllReduce
from npulab.simulator.tasks import Group


class Buckets:
    """A bucket closes with the gradient that brings it to `size` bytes, and is reduced while the rest are made."""

    def __init__(self, size: int, holders: Callable[[Value], tuple[Group, ...]]) -> None:
        self._size = size
        self._holders = holders
        self._open: dict[tuple[tuple[Group, ...], Hashable], dict[Value, Value]] = {}
        self._filled: dict[Hashable, int] = {}
        self._closed = 0
        self._reduced: dict[Value, Value] = {}

    def add(self, parameter: Value, grad: Value) -> None:
        groups = self._holders(parameter)
        if len(groups[0]) == 1:
            self._reduced[parameter] = grad
            return
        key = groups, grad.dtype
        self._open.setdefault(key, {})[parameter] = grad
        self._filled[key] = self._filled.get(key, 0) + grad.type.nbytes
        if self._filled[key] >= self._size:
            self._close(key)

    def finish(self) -> dict[Value, Value]:
        """Each parameter's gradient, summed over the ranks that hold it."""
        for key in list(self._open):
            self._close(key)
        return self._reduced

    def _close(self, key: tuple[tuple[Group, ...], Hashable]) -> None:
        grads, _ = self._open.pop(key), self._filled.pop(key)
        with origin(Origin(f"bucket {self._closed}", tuple(f"{parameter.name}/reduced" for parameter in grads))):
            sums = AllReduce(key[0], bucket=True).node(*grads.values()).outputs
        self._reduced.update(zip(grads, sums, strict=True))
        self._closed += 1
