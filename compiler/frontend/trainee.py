"""A model that is to be trained, before it is known how the batch is shared among ranks and micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

from npulab.compiler.frontend.signature import DeclaredInput
from npulab.compiler.training.options import Loss
from npulab.compiler.training.trainable import Trainable
from npulab.compiler.workload import Workload
from npulab.simulator.program.tensors import Array, Shape

Axes: TypeAlias = Mapping[str, int | None]
"""The axis along which each array of a batch is cut, or None if every rank and micro-batch gets it whole."""


class Trainee(ABC):
    """A model whose shapes are not settled yet. `trainable` imports it for those of one micro-batch."""

    inputs: Sequence[DeclaredInput]
    """The inputs as the source declares them. A batch size that is fixed here is the micro-batch's."""
    share: Mapping[str, Shape] = MappingProxyType({})
    """The shapes that the user has stated for one rank's share of the batch."""
    batch_axes: Axes | None = None
    """The axes of the inputs and the target, if the model knows them. Otherwise its predictions must show them."""
    derived: Sequence[str] = ()
    """The arrays of a batch that `prepared` works out from the others."""

    def loss(self, asked: Loss | None) -> Loss:
        return asked or Loss.MSE

    def prepared(self, batch: Mapping[str, Array]) -> Mapping[str, Array]:
        """A global batch as the model and its loss take it, from the one that the user gave."""
        return batch

    @abstractmethod
    def trainable(self, shapes: Mapping[str, Shape], frozen: Sequence[str], *, is_repeated: bool) -> Trainable:
        """Import the model for `shapes`. `is_repeated` tells whether a later call goes on from the first."""

    def workload(self, shapes: Mapping[str, Shape], turns: int) -> Workload | None:
        """The tokens and FLOPs of `turns` micro-batches of `shapes`, if the model knows them."""
        return None

    def prediction_shape(self, shapes: Mapping[str, Shape]) -> Shape | None:
        """The shape of the output that takes the loss, if there is one."""
        return None

    def prediction(self, inputs: Mapping[str, Array]) -> Array | None:
        """The output that takes the loss, if the host can work it out by itself."""
        return None
