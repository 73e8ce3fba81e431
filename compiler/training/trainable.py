"""A model as training takes it, whichever framework it comes from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from npulab.compiler.graph import Graph
from npulab.compiler.ops.storage import Input


class OutputGradient(Input):
    """Stands for the gradient of the first output, in a backward pass that came with its model."""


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
