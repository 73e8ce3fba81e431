"""A run's ranks, laid out along named axes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from npulab.simulator.errors import InputError, nearest_multiples
from npulab.simulator.program.tasks import Group


class Axis(StrEnum):
    TP = "tp"
    CP = "cp"
    DP = "dp"
    PP = "pp"
    EP = "ep"
    """The faster part of `dp`, along which ranks hold different experts."""
    EDP = "edp"
    """The rest of `dp`, along which they hold the same ones."""


class RankGroups(NamedTuple):
    """A way to group the ranks, and the name under which the trace lists its collectives."""

    axis: str
    groups: tuple[Group, ...]

    @property
    def size(self) -> int:
        return len(self.groups[0])


@dataclass(frozen=True)
class Mesh:
    """The size of each axis. Ranks are numbered with `tp` fastest, then `cp`, `dp` and `pp`."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, ranks: int | None, *, tp: int = 1, cp: int = 1, pp: int = 1, ep: int = 1) -> "Mesh":
        """The mesh in which `dp` is what the other axes leave of `ranks`. By default those are as few as can be."""
        least = tp * cp * pp * ep
        if ranks is not None and ranks % least:
            sizes = {Axis.TP: tp, Axis.CP: cp, Axis.PP: pp, Axis.EP: ep}
            axes = " × ".join(f"--{axis} {size}" for axis, size in sizes.items() if size > 1)
            nearest = nearest_multiples(ranks, least)
            raise InputError(f"{ranks} ranks do not divide by {axes}; try --ranks {nearest}")
        return cls(tp, cp, (ranks or least) // (tp * cp * pp), pp, ep)

    @property
    def ranks(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    @property
    def replica(self) -> int:
        """How many ranks work on one part of the batch."""
        return self.tp * self.cp * self.pp

    @property
    def sharing_tokens(self) -> int:
        """How many ranks take the same input in inference, where those along `ep` do too."""
        return self.replica * self.ep

    @property
    def sizes(self) -> dict[str, int]:
        return dict(vars(self))

    @property
    def splits_model(self) -> bool:
        """Whether ranks do more than share a batch."""
        return self.tp * self.cp * self.pp * self.ep > 1

    def size(self, *axes: Axis) -> int:
        return math.prod(self.dp // self.ep if axis is Axis.EDP else self.sizes[axis] for axis in axes)

    def stride(self, axis: Axis) -> int:
        """The difference between the numbers of two ranks that are neighbours along `axis`."""
        faster = {Axis.TP: 1, Axis.CP: self.tp, Axis.EDP: self.tp * self.cp * self.ep, Axis.PP: self.ranks // self.pp}
        return faster.get(axis, self.tp * self.cp)

    def position(self, rank: int, axis: Axis) -> int:
        return rank // self.stride(axis) % self.size(axis)

    def along(self, *axes: Axis) -> RankGroups:
        """The groups of the ranks that differ only along `axes`. They go by the name of the last that is split."""
        return RankGroups(next((axis for axis in reversed(axes) if self.size(axis) > 1), axes[-1]), _groups(self, axes))


@cache
def _groups(mesh: Mesh, axes: tuple[Axis, ...]) -> tuple[Group, ...]:
    by_first: defaultdict[int, list[int]] = defaultdict(list)
    for rank in range(mesh.ranks):
        by_first[rank - sum(mesh.position(rank, axis) * mesh.stride(axis) for axis in axes)].append(rank)
    return tuple(map(tuple, by_first.values()))
