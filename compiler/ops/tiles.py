"""Kernels that address a tensor by tiles of its rows, so that cutting it and joining it take no copy.

The rows are seen as [blocks, tiles, rest], and a tile has its run of every block.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from npulab.compiler.graph.layouts import Layouts, Types
from npulab.compiler.ops.wrappers import Wrapper
from npulab.simulator.program.tensors import Array, Layout, Shape

T = TypeVar("T")


def tile_shape(shape: Shape, tiles: int) -> Shape:
    """It keeps the rank, so that a bias broadcasts as it does against the whole."""
    return (*[1] * (len(shape) - 2), math.prod(shape[:-1]) // tiles, shape[-1])


class Tiled(Wrapper, abstract=True):
    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        """What is addressed by tiles is ND, and so is all that must lie as it does."""
        seen = self.shown_types(inputs)
        own = list(self.op.layouts(seen, outputs))
        pinned = {own[position] for position in self._positions}
        own = [Layout.ND if entry in pinned else entry for entry in own]
        return [*own[: len(seen)], *[Layout.ND] * (len(inputs) - len(seen)), *own[len(seen) :]]

    @property
    def _positions(self) -> Sequence[int]:
        raise NotImplementedError


class OneTile(Tiled):
    """An op that works row by row, on one tile of the inputs at the positions `cut`."""

    cut: tuple[int, ...]
    tile: int
    tiles: int
    blocks: int = 1

    def shown(self, inputs: Sequence[Array]) -> Sequence[Array]:
        def own(x: Array) -> Array:
            return x.reshape(self.blocks, self.tiles, -1)[:, self.tile].reshape(tile_shape(x.shape, self.tiles))

        return [own(x) if position in self.cut else x for position, x in enumerate(inputs)]

    def shown_types(self, inputs: Types) -> Types:
        return [x.with_shape(tile_shape(x.shape, self.tiles)) if at in self.cut else x for at, x in enumerate(inputs)]

    @property
    def _positions(self) -> Sequence[int]:
        return self.cut


class TiledInput(NamedTuple):
    position: int
    shape: Shape
    tiles: int
    blocks: int


class FromTiles(Tiled):
    """An op on inputs that lie in tiles. Each one's first tile has its position, and the others follow all inputs."""

    tiled: tuple[TiledInput, ...]

    def shown(self, inputs: Sequence[Array]) -> Sequence[Array]:
        def joined(tiles: Sequence[Array], whole: TiledInput) -> Array:
            return np.concatenate([tile.reshape(whole.blocks, -1) for tile in tiles], 1).reshape(whole.shape)

        return self._joined(inputs, joined)

    def shown_types(self, inputs: Types) -> Types:
        return self._joined(inputs, lambda tiles, whole: tiles[0].with_shape(whole.shape))

    @property
    def _positions(self) -> Sequence[int]:
        return [each.position for each in self.tiled]

    def _joined(self, inputs: Sequence[T], join: Callable[[Sequence[T], TiledInput], T]) -> list[T]:
        count = len(inputs) - sum(each.tiles - 1 for each in self.tiled)
        own, others = list(inputs[:count]), iter(inputs[count:])
        for each in self.tiled:
            own[each.position] = join([own[each.position], *islice(others, each.tiles - 1)], each)
        return own
