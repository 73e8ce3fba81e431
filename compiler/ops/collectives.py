"""Exchanges between ranks. Those that cut or join a tensor do so along its first axis."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np
from pydantic import BeforeValidator

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Layouts, Types, pairwise, plain
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.shapes import common_dtype, replaced
from npulab.simulator.program.tasks import Exchange, Group
from npulab.simulator.program.tensors import DType, TensorType

DATA_PARALLEL = "dp"
"""The mesh axis of the ranks that share a batch."""


def _as_groups(groups: Any) -> Any:
    """An ONNX attribute can list one group flat, or hold several as a matrix."""
    return [groups] if groups and isinstance(groups[0], int) else groups


Groups: TypeAlias = Annotated[tuple[Group, ...], BeforeValidator(_as_groups)]


def require_groups(groups: Sequence[Group]) -> None:
    members = [rank for group in groups for rank in group]
    if not members or min(members) < 0 or len(set(members)) < len(members) or len(set(map(len, groups))) > 1:
        raise ShapeError(f"groups must be of one size and share no rank, got {[list(group) for group in groups]}")


class Communication(Op, abstract=True):
    domain = DEVICE_DOMAIN
    has_effect = True
    exchange: ClassVar[Exchange]

    _: KW_ONLY
    mesh_axis: str = ""
    """The name of the axis along which its groups lie, such as `tp`."""

    @property
    def rank_groups(self) -> tuple[Group, ...]:
        raise NotImplementedError

    @property
    def root_member(self) -> int:
        return 0

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        """Ranks may run different graphs, which are compiled apart, so they meet in ND."""
        return plain(inputs, outputs)

    def __post_init__(self) -> None:
        require_groups(self.rank_groups)


class Collective(Communication, abstract=True):
    groups: Groups
    """Each rank exchanges within the group that holds it."""

    @property
    def rank_groups(self) -> tuple[Group, ...]:
        return self.groups

    def _share(self, x: TensorType) -> TensorType:
        members = len(self.groups[0])
        if not x.rank or x.shape[0] % members:
            raise ShapeError(f"cannot cut the first axis of {x} into {members} equal parts")
        return x.with_shape(replaced(x.shape, 0, x.shape[0] // members))


class AllReduce(Collective):
    """Sums in place. Several inputs lie side by side in memory, and go as one transfer."""

    exchange = Exchange.ALL_REDUCE

    bucket: bool = False
    """Whether the inputs are parameters' gradients, which the backward pass need not wait for."""

    def infer(self, *tensors: TensorType) -> tuple[TensorType, ...]:
        if not tensors:
            raise ShapeError("needs at least one input")
        common_dtype(*tensors)
        return tensors

    def overwrites(self, node: Node) -> Sequence[int]:
        return range(len(node.inputs))

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        """A gradient is reduced in the layout of its parameter."""
        return pairwise(inputs) if self.bucket else plain(inputs, outputs)

    def gradient(self, node: Node, *grads: Value) -> Sequence[Value]:
        return AllReduce(self.groups, mesh_axis=self.mesh_axis).node(*grads).outputs


class AllGather(Collective):
    exchange = Exchange.ALL_GATHER

    def infer(self, x: TensorType) -> TensorType:
        rows = x.shape[0] if x.rank else 1
        return x.with_shape(replaced(x.shape, 0, rows * len(self.groups[0])))

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [ReduceScatter(self.groups, mesh_axis=self.mesh_axis)(grad)]


class ReduceScatter(Collective):
    exchange = Exchange.REDUCE_SCATTER

    bucket: bool = False
    """Whether the input holds parameters' gradients, as an `AllReduce`'s may."""

    def infer(self, x: TensorType) -> TensorType:
        return self._share(x)

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [AllGather(self.groups, mesh_axis=self.mesh_axis)(grad)]


class AllToAll(Collective):
    exchange = Exchange.ALL_TO_ALL

    def infer(self, x: TensorType) -> TensorType:
        self._share(x)
        return x

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [self(grad)]


def is_bucket(op: Op) -> bool:
    return isinstance(op, AllReduce | ReduceScatter) and op.bucket


class Rooted(Collective, abstract=True):
    root: int = 0
    """A position in the group."""

    @property
    def root_member(self) -> int:
        return self.root

    def infer(self, x: TensorType) -> TensorType:
        if not 0 <= self.root < len(self.groups[0]):
            raise ShapeError(f"the root must be a position in a group of {len(self.groups[0])}, got {self.root}")
        return x

    def overwrites(self, node: Node) -> Sequence[int]:
        return [0]


class Broadcast(Rooted):
    exchange = Exchange.BROADCAST

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [Reduce(self.groups, self.root, mesh_axis=self.mesh_axis)(grad)]


class Reduce(Rooted):
    """The root gets the sum, and the others zeros."""

    exchange = Exchange.REDUCE

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [Broadcast(self.groups, self.root, mesh_axis=self.mesh_axis)(grad)]


class PointToPoint(Communication, abstract=True):
    """A Send and its Recv meet like a collective of two: neither ends before both have started."""

    exchange = Exchange.SEND

    source: int
    target: int

    @property
    def rank_groups(self) -> tuple[Group, ...]:
        return ((self.source, self.target),)

    def __post_init__(self) -> None:
        if self.source == self.target:
            raise ShapeError(f"nothing can be sent from rank {self.source} to itself")
        super().__post_init__()


class Send(PointToPoint):
    def infer(self, x: TensorType) -> tuple[()]:
        return ()

    def gradient(self, node: Node) -> Sequence[Value]:
        (x,) = node.inputs
        return [Recv(self.target, self.source, x.shape, x.dtype, mesh_axis=self.mesh_axis)(after=[node])]


class Recv(PointToPoint):
    shape: tuple[int, ...] = ()
    dtype: DType = np.dtype(np.float32)

    def infer(self) -> TensorType:
        if min(self.shape, default=0) < 0:
            raise ShapeError(f"needs a fixed shape, got {list(self.shape)}")
        return TensorType(self.dtype, self.shape)

    def send_back(self, grad: Value) -> Node:
        return Send(self.target, self.source, mesh_axis=self.mesh_axis).node(grad)
