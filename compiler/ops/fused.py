"""Kernels that run several ops in one launch. Their intermediates stay on the core, and are never rounded."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Annotated, TypeVar, cast

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Layouts, Types, plain
from npulab.compiler.graph.op import STORED_WITH_ITS_NAME, Narrowing
from npulab.compiler.graph.registry import is_built_in
from npulab.compiler.ops.activations import Unary, UnaryGrad
from npulab.compiler.ops.arithmetic import Arithmetic, Pow
from npulab.compiler.ops.logic import Predicate, Where
from npulab.simulator.program.tensors import Array, Layout, TensorType, is_float
from npulab.simulator.program.work import Engine, OpClass, Work

T = TypeVar("T")
MAX_OPS = 16
"""A core's buffer holds a tile of every live intermediate, so a kernel cannot grow without end."""
MAX_OPERANDS = 64
"""A sum of more operands stays a kernel by itself. Each of its producers would otherwise look at all of them."""


class Fused(Op):
    """A small graph of ops with one result each. The last gives the kernel's."""

    domain = None

    ops: tuple[Annotated[Op, *STORED_WITH_ITS_NAME], ...]
    reads: tuple[tuple[int, ...], ...]
    """Each op's operands, as positions among the kernel's inputs followed by the ops' results."""

    @property
    def type_name(self) -> str:
        return "_".join(["FusionOp", *(op.type_name for op in self.ops)])

    def infer(self, *inputs: TensorType) -> TensorType:
        if not self.ops or len(self.ops) != len(self.reads):
            raise ShapeError(f"needs at least one op and the reads of each, got {len(self.ops)} and {len(self.reads)}")
        for available, positions in enumerate(self.reads, len(inputs)):
            if not all(0 <= position < available for position in positions):
                raise ShapeError(f"an op reads {list(positions)}, but only {available} values come before it")
        return self._trace(inputs, _infer)[-1]

    def compute(self, *inputs: Array) -> Array:
        return self._trace(inputs, _compute)[-1]

    def narrowing(self) -> Narrowing:
        return max((op.narrowing() for op in self.ops), key=lambda narrowing: narrowing.value)

    def _trace(self, inputs: Sequence[T], apply: Callable[[Op, list[T]], T]) -> list[T]:
        values = list(inputs)
        for op, positions in zip(self.ops, self.reads, strict=True):
            values.append(apply(op, [values[position] for position in positions]))
        return values


def _infer(op: Op, operands: list[TensorType]) -> TensorType:
    return cast(TensorType, op.infer(*operands))


def _compute(op: Op, operands: list[Array]) -> Array:
    dtype = _infer(op, [TensorType.of(operand) for operand in operands]).dtype
    is_narrow = is_float(dtype) and dtype.itemsize == 2
    return np.asarray(op.compute(*operands)).astype(np.float32 if is_narrow else dtype, copy=False)


class WithEpilogue(Fused, abstract=True):
    """A cube op on the first inputs, and elementwise ops on each tile of its result as that leaves the cube."""

    def work(self, inputs: Types, outputs: Types) -> Work:
        own = len(self.reads[0])
        main = self.ops[0].work(inputs[:own], outputs)
        return replace(main, op_type=self.type_name, inputs=(*main.inputs, *inputs[own:]))

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        """Return the cube op's layouts. A residual lies as the result does."""
        own = len(self.reads[0])
        *main, result = self.ops[0].layouts(inputs[:own], outputs)
        extra = (result if type.shape == outputs[0].shape else Layout.ND for type in inputs[own:])
        return [*main, *extra, result]

    def narrowing(self) -> Narrowing:
        return Narrowing.GAINS


class FusedConv(WithEpilogue):
    op_class = OpClass.CONV


class FusedConvGrad(WithEpilogue):
    op_class = OpClass.CONV_GRAD


class FusedMatMul(WithEpilogue):
    op_class = OpClass.MATMUL


class FusedRotary(Fused):
    """A `RotaryMul`, as stored models have it."""

    type_name = "RotaryMul"
    layouts = staticmethod(plain)


class FusedAttention(Fused):
    """`softmax(q @ k.T) @ v` with whatever scales, masks and moves its heads. The scores never reach memory.

    Its first inputs are q, k and v, with their axes in any order, and then any mask that is computed at run time.
    """

    op_class = OpClass.ATTENTION
    type_name = "FusedAttention"

    def work(self, inputs: Types, outputs: Types) -> Work:
        types = self._trace(inputs, _infer)
        first, second = (step for step, op in enumerate(self.ops) if op.op_class is OpClass.MATMUL)
        scores, context = types[len(inputs) + first], types[len(inputs) + second]
        queries, keys = scores.shape[-2:]
        batch = scores.shape[0] if scores.rank > 2 else 1
        left = types[self.reads[first][0]]
        depth, value_depth = left.shape[-2] * left.shape[-1] // queries, context.shape[-1]

        def by_head(type: TensorType, length: int, width: int) -> TensorType:
            """Keys and values may be shared by several heads, or by the whole batch."""
            matrices = max(1, type.size // (length * width))
            images = 1 if matrices % batch else batch
            return type.with_shape((images, matrices // images, length, width))

        q, k, v, *others = inputs
        operands = by_head(q, queries, depth), by_head(k, keys, depth), by_head(v, keys, value_depth), *others
        return super().work(operands, (by_head(outputs[0], queries, value_depth),))

    def narrowing(self) -> Narrowing:
        return Narrowing.GAINS


def engine_of(node: Node) -> Engine:
    return node.op.engine([value.type for value in (*node.inputs, *node.outputs)])


def is_elementwise(node: Node) -> bool:
    """Whether a node may join a fused vector kernel.

    A cast may not, as it would fix a dtype that the precision mode has yet to choose. A custom op states its own work.
    """
    return (
        isinstance(node.op, Unary | UnaryGrad | Arithmetic | Pow | Predicate | Where)
        and is_built_in(type(node.op))
        and node.op.op_class is OpClass.ELEMENTWISE
        and len(node.outputs) == 1
        and len(node.inputs) <= MAX_OPERANDS
        and not (node.absent or node.op.has_effect)
        and engine_of(node) is Engine.VECTOR
    )


def operands_of(region: Collection[Node]) -> list[Value]:
    """Return the values that a region reads from outside, in the order of first use."""
    read = (value for node in _in_order(region) for value in node.inputs)
    return list(dict.fromkeys(value for value in read if value.node not in region))


def as_kernel(kind: type[Fused], region: Collection[Node], first: Sequence[Value] = ()) -> Value:
    """Return the result of one kernel that computes the region's last node. Its inputs start with `first`."""
    nodes = _in_order(region)
    inputs = [*first, *(value for value in operands_of(region) if value not in first)]
    position = {value: index for index, value in enumerate([*inputs, *(node.output for node in nodes)])}
    reads = [tuple(position[value] for value in node.inputs) for node in nodes]
    if nodes[0].inputs == tuple(first):  # even if one value fills two of them
        reads[0] = tuple(range(len(first)))
    return kind(tuple(node.op for node in nodes), tuple(reads))(*inputs)


def _in_order(region: Collection[Node]) -> list[Node]:
    return sorted(region, key=lambda node: node.serial)
