"""Scratch memory, which lives for one task alone."""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from npulab.compiler.graph import Node, Value
from npulab.compiler.graph.layouts import Types
from npulab.simulator.errors import InputError
from npulab.simulator.program.tasks import Pool
from npulab.simulator.program.tensors import TensorType


class Workspace(Value):
    """A job's scratch memory, which is planned like an output that nothing reads."""

    __slots__ = ()
    pool: ClassVar[Pool] = Pool.HBM

    @property
    def name(self) -> str:
        return f"{self.node.name}/workspace{self.index}"


class PeerWorkspace(Workspace):
    """Scratch memory for the collectives in a job's bodies."""

    __slots__ = ()
    pool = Pool.P2P


def raw_bytes(count: int) -> TensorType:
    return TensorType(np.dtype(np.uint8), (count,))


def declared_sizes(node: Node, inputs: Types, outputs: Types) -> list[int]:
    """The op may be a user's own."""
    sizes = node.op.workspaces(inputs, outputs)
    if not isinstance(sizes, list | tuple) or not all(
        isinstance(size, int | np.integer) and size > 0 for size in sizes
    ):
        raise InputError(f"node {node.name!r} asks for the workspaces {sizes!r}; give a list of whole sizes above 0")
    return [int(size) for size in sizes]


def make_workspaces(node: Node, sizes: Iterable[int], first: int = 0) -> tuple[Workspace, ...]:
    return tuple(Workspace(node, index, raw_bytes(size), None) for index, size in enumerate(sizes, first))
