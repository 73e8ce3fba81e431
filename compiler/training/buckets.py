"""Groups gradients, in the order they become ready, into buckets that are each reduced by one collective."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npulab.compiler.graph import Origin, Value, origin
from npulab.compiler.ops.collectives import AllReduce
from npulab.compiler.ops.precision import Unscale
from npulab.compiler.training.options import TrainingOptions
from npulab.compiler.training.parameters import matches
from npulab.simulator.program.tasks import Group
from npulab.simulator.units import MIB


class _Kind(NamedTuple):
    """What the gradients in one bucket have in common."""

    groups: tuple[Group, ...]
    dtype: str


@dataclass
class _Bucket:
    grads: dict[str, Value] = field(default_factory=dict)
    nbytes: int = 0


class Buckets:
    """A bucket closes with the gradient that brings it to its size, and is reduced while the rest are made.

    With a `loss_scale`, which every narrow precision has, it is unscaled first. So ranks always add up float32.
    """

    def __init__(self, options: TrainingOptions) -> None:
        self._options = options
        self._loss_scale = options.loss_scale
        self._open: dict[_Kind, _Bucket] = {}
        self._closed = 0
        self._replicated: dict[str, tuple[Value, tuple[Group, ...]]] = {}
        self._reduced: dict[str, Value] = {}

    def add(self, parameter: str, grad: Value) -> None:
        holders = (groups for pattern, groups in self._options.replicas.items() if matches(parameter, pattern))
        if groups := next(holders, None):
            self._replicated[parameter] = grad, groups
        else:
            self._fill(parameter, grad, self._options.data_parallel)

    def finish(self) -> dict[str, Value]:
        """Each parameter's gradient, summed over the ranks that hold it."""
        self._close_all()
        # Replicas may be in different graphs, as tied embeddings are in a pipeline, where one's gradient is ready only
        # after the other's rank has gone on. So they come last, in an order that every rank can work out alone.
        for parameter in sorted(self._replicated):
            self._fill(parameter, *self._replicated[parameter])
        self._close_all()
        return self._reduced

    def _fill(self, parameter: str, grad: Value, groups: tuple[Group, ...]) -> None:
        if len(groups[0]) == 1 and not self._loss_scale:
            self._reduced[parameter] = grad
            return
        kind = _Kind(groups, grad.dtype.name)
        bucket = self._open.setdefault(kind, _Bucket())
        bucket.grads[parameter] = grad
        bucket.nbytes += grad.type.nbytes
        if bucket.nbytes >= self._options.bucket_mb * MIB:
            self._close(kind)

    def _close_all(self) -> None:
        for kind in sorted(self._open):
            self._close(kind)

    def _close(self, kind: _Kind) -> None:
        grads = self._open.pop(kind).grads
        name, values = f"bucket {self._closed}", tuple(grads.values())
        if self._loss_scale:
            with origin(Origin(f"{name}/unscale", tuple(f"{parameter}/unscaled" for parameter in grads))):
                values = Unscale(self._loss_scale).node(*values).outputs
        if len(kind.groups[0]) > 1:
            with origin(Origin(name, tuple(f"{parameter}/reduced" for parameter in grads))):
                values = AllReduce(kind.groups, bucket=True).node(*values).outputs
        self._reduced.update(zip(grads, values, strict=True))
        self._closed += 1
