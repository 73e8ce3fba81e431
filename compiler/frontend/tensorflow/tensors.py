"""Symbolic tensors. Computing with one adds ONNX nodes to the body that is being written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from onnx import helper

from npulab.compiler.frontend.tensorflow.inference import MAX_FOLDED, TensorFacts, infer_results
from npulab.compiler.frontend.tensorflow.protos import INT64, NumpyType

END = np.iinfo(np.int64).max
Operand: TypeAlias = "Tensor | int | float | list[int] | None"
"""An input of `emit`. A number takes the dtype of the tensors beside it, and a list is of int64."""

_BODY: ContextVar["TranslatedBody"] = ContextVar("body")
_NODE: ContextVar[str] = ContextVar("node", default="")
_PLUMBING = frozenset({"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Cast", "Identity", "Shape", "After"})


class Provenance(IntEnum):
    """A constant's role before its graph was frozen. Of two findings, the later in this list holds."""

    LITERAL = 0
    UNCLEAR = 1
    VARIABLE = 2
    STATISTIC = 3


def _unary(op: str) -> Callable[["Tensor"], "Tensor"]:
    return lambda x: emit(op, x)


def _binary(op: str) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda a, b: emit(op, a, b)


@dataclass(eq=False)
class Tensor(TensorFacts):
    """A tensor of the ONNX model. Its operators are ONNX's, so `/` rounds integers toward zero. `==` is identity."""

    is_named: bool = False
    """Whether `name` is the user's, and so comes first where two tensors want it."""
    is_weight: bool = False
    provenance: Provenance = Provenance.LITERAL
    nchw: "Tensor | None" = None
    """The same elements with the channels first, in any rank, if they were computed that way."""
    flattened: "Tensor | None" = None
    """The channels-first image whose channels-last form was reshaped to these rows."""
    interleaved: "tuple[Tensor, list[int]] | None" = None
    """The channels-first image whose blocks, of these sizes, were moved to this batch."""

    __neg__, __abs__, __invert__ = _unary("Neg"), _unary("Abs"), _unary("Not")
    __add__, __sub__, __mul__, __truediv__ = _binary("Add"), _binary("Sub"), _binary("Mul"), _binary("Div")
    __lt__, __le__, equals = _binary("Less"), _binary("LessOrEqual"), _binary("Equal")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")

    def __rsub__(self, other: Operand) -> "Tensor":
        return emit("Sub", other, self)

    def __getitem__(self, rows: slice) -> "Tensor":
        return emit("Slice", self, [rows.start or 0], [END if rows.stop is None else rows.stop], [0])

    def take(self, index: "Tensor | int | list[int]", axis: int = 0) -> "Tensor":
        return emit("Gather", self, index if isinstance(index, Tensor) else constant(index), axis=axis)

    def size(self, axis: int) -> "Tensor":
        """Return the size of an axis as a tensor, which serves even where `known_size` fails."""
        return shape_of(self).take(axis)

    def cast(self, dtype: NumpyType) -> "Tensor":
        return self if self.dtype == dtype else emit("Cast", self, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, shape: "Tensor | list[int]") -> "Tensor":
        return emit("Reshape", self, shape.cast(INT64) if isinstance(shape, Tensor) else shape, allowzero=1)

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        return self if list(axes) == list(range(len(axes))) else emit("Transpose", self, perm=list(axes))

    def unsqueeze(self, *axes: int) -> "Tensor":
        return emit("Unsqueeze", self, list(axes)) if axes else self


@dataclass(eq=False)
class PendingNode:
    """An ONNX node, whose tensors get their final names when the model is written."""

    op: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, Any]
    name: str
    domain: str = ""
    is_named: bool = False


@dataclass(eq=False)
class TranslatedBody:
    inputs: list[Tensor] = field(default_factory=list)
    steps: list[PendingNode] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    checks: list[Tensor] = field(default_factory=list)
    """A result of each step that can stop the run, and so stays though nothing reads it."""
    is_root: bool = False


@contextmanager
def writing(body: TranslatedBody) -> Iterator[TranslatedBody]:
    token = _BODY.set(body)
    try:
        yield body
    finally:
        _BODY.reset(token)


def current_body() -> TranslatedBody:
    return _BODY.get()


@contextmanager
def standing_for(name: str) -> Iterator[None]:
    """Name the steps that are added inside `NAME/OP`, but for the last that does real work, which gets `name`."""
    steps, token = _BODY.get().steps, _NODE.set(name)
    start = len(steps)
    try:
        yield
    finally:
        _NODE.reset(token)
    if own := [step for step in steps[start:] if step.name == f"{name}/{step.op}" and not step.is_named]:
        main = ([step for step in own if step.op not in _PLUMBING and not step.op.endswith("Gradient")] or own)[-1]
        main.name, main.is_named = name, True


def add_step(
    op: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor], domain: str = "", **attributes: Any
) -> None:
    """Add a node whose results the caller has typed."""
    step = PendingNode(op, list(inputs), list(outputs), attributes, f"{_NODE.get()}/{op}", domain)
    for output in outputs:
        output.name = step.name
    _BODY.get().steps.append(step)


def emit_several(op: str, count: int, *operands: Operand, **attributes: Any) -> list[Tensor]:
    peers = [each.dtype for each in operands[op == "Where" :] if isinstance(each, Tensor)]
    inputs = [
        each
        if each is None or isinstance(each, Tensor)
        else constant(each, INT64 if isinstance(each, list) else peers[0])
        for each in operands
    ]
    results = infer_results(Tensor, op, count, inputs, attributes)
    # Floats keep their nodes, so that a gradient can reach the weights behind them.
    if all(each.value is not None and each.dtype.kind in "iub" for each in results):
        return [constant(each.value, each.dtype) for each in results]
    add_step(op, inputs, results, **attributes)
    return results


def emit(op: str, *operands: Operand, **attributes: Any) -> Tensor:
    return emit_several(op, 1, *operands, **attributes)[0]


def constant(values: Any, dtype: Any = INT64) -> Tensor:
    array = np.asarray(values, dtype)
    small = array if array.size <= MAX_FOLDED and array.dtype != object else None
    return Tensor(array.dtype, array.shape, "constant", stored=array, is_constant=True, value=small)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return emit("Where", condition, if_true, if_false)


def vector(*pieces: Tensor | int) -> Tensor:
    """Join numbers and vectors into one vector of int64."""
    parts = [constant([each]) if isinstance(each, int) else each.cast(INT64) for each in pieces]
    parts = [each if each.dims is not None and each.rank == 1 else each.reshape([-1]) for each in parts]
    return parts[0] if len(parts) == 1 else emit("Concat", *parts, axis=0)


def shape_of(x: Tensor) -> Tensor:
    if x.is_static:
        return constant(x.dims)
    if x.nchw:
        return shape_of(x.nchw).take([0, *range(2, x.rank), 1])
    shape = emit("Shape", x)
    if x.dims is not None:
        shape.partial_value = np.array([np.nan if size is None else size for size in x.dims], np.float64)
    return shape


def filled(shape: Tensor, element: float, dtype: NumpyType) -> Tensor:
    return emit("Expand", constant(element, dtype), vector(shape))


def arange(limit: Tensor) -> Tensor:
    return emit("Range", 0, limit.cast(INT64), 1)
