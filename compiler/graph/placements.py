"""How a value lies on the ranks along one axis of a mesh: whole on each, as a partial sum, or in shards."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, TypeAlias

from npulab.simulator.program.tensors import Shape


class FullSize(Enum):
    """The placements in which each rank holds a tensor of the value's own shape."""

    WHOLE = auto()
    PARTIAL = auto()
    """The value is the sum of the ranks' tensors."""


WHOLE: Final = FullSize.WHOLE
PARTIAL: Final = FullSize.PARTIAL


@dataclass(frozen=True)
class Shard:
    """Dimension `dim` is seen as [blocks, ranks, rest], and each rank holds its run of every block.

    Blocks keep a shard what it is when a reshape folds the batch into the rows, or when q, k and v are one matrix.
    """

    dim: int
    blocks: int = 1

    def fits(self, shape: Shape, ranks: int) -> bool:
        return self.dim < len(shape) and all(shape) and not shape[self.dim] % (self.blocks * ranks)

    def flat(self, shape: Shape) -> "Shard":
        """The same shard of the flattened tensor, which is the same for all its views."""
        return Shard(0, math.prod(shape[: self.dim]) * self.blocks)

    def unflattened(self, shape: Shape, ranks: int) -> "Shard | None":
        """This flat shard in a view of `shape`, unless it would cut more than one dimension there."""
        blocks = self.blocks
        for dim, size in enumerate(shape):
            if (shard := Shard(dim, blocks)).fits(shape, ranks):
                return shard
            if not size or blocks % size:
                break
            blocks //= size
        return None


Placement: TypeAlias = FullSize | Shard


def flattened(placement: Placement, shape: Shape) -> Placement:
    return placement.flat(shape) if isinstance(placement, Shard) else placement


def local_shape(shape: Shape, placement: Placement, ranks: int) -> Shape:
    """The shape of what one rank holds."""
    cut = placement.dim if isinstance(placement, Shard) else None
    return tuple(size // ranks if dim == cut else size for dim, size in enumerate(shape))
