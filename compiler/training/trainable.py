"""A model as training takes it, whichever framework it comes from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Graph
from npulab.compiler.ops.storage import Input
from npulab.compiler.parallel.plans import Plan
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.tensors import Array, is_float


class OutputGradient(Input):
    """Stands for the gradient of the first output, in a backward pass that came with its model."""


class MicroBatches(NamedTuple):
    """How a rank takes its share of the batch."""

    turns: int = 1
    stacked: Collection[str] = ()
    """The inputs that differ between the turns. The step takes them with a leading axis of micro-batches."""


@dataclass(frozen=True, eq=False)
class Trainable:
    graph: Graph
    """The model, with its weights as variables. Its effects keep running statistics and other buffers up to date."""
    weights: Mapping[str, str]
    """For each of the source's names for a weight, its variable. A tied weight has several names."""
    freezable: Collection[str]
    """The names that `--freeze` may match."""
    trained: tuple[str, ...]
    """The variables that are to follow their gradients."""
    has_backward: bool = False
    """Whether the outputs after the first are the gradients of `trained`, as worked out from an `OutputGradient`."""
    lost: Collection[str] = ()
    """Parameters that are to be trained, and that the source's exporter has not kept."""
    rows: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For each of the source's weights that is stacked with others, its variable and its row there."""
    checkpoints: Mapping[str, int] = field(default_factory=dict)
    """For each of the source's nodes that it asks to have recomputed, the number of its checkpoint."""
    micro_batches: MicroBatches = field(default_factory=MicroBatches)
    """The graph takes one of them."""
    plan: Plan = field(default_factory=dict)
    """How its variables are cut over the `tp` axis."""

    def require_whole(self) -> None:
        if self.lost:
            raise InputError(
                f"the file lacks the parameters {some(map(repr, self.lost))} of its module, which the exporter has "
                "folded, merged or dropped; export it with optimize=False, train the module itself, or --freeze them"
            )


def unless_blank(weight: Array) -> Array:
    """Noise in place of zeros, which would hide all that comes before them until training has changed them."""
    if not is_float(weight.dtype) or weight.any():
        return weight
    return np.random.default_rng(0).normal(0, 0.1, weight.shape).astype(weight.dtype)
