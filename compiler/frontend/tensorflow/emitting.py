"""Adds ONNX nodes to the body that is being written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from onnx import helper

from npulab.compiler.frontend.tensorflow.inference import results_of
from npulab.compiler.frontend.tensorflow.protos import NumpyType
from npulab.compiler.frontend.tensorflow.tensors import (
    INT64,
    Operand,
    PendingNode,
    TranslatedBody,
    TranslatedTensor,
    constant,
)

_BODY: ContextVar[TranslatedBody] = ContextVar("body")
_NODE: ContextVar[str] = ContextVar("node", default="")
_ASIDES = frozenset({"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Cast", "Identity", "Shape", "After"})
END = np.iinfo(np.int64).max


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
    """The last step that does real work takes the user's name for the node, and the others `NAME/OP`."""
    steps, token = _BODY.get().steps, _NODE.set(name)
    start = len(steps)
    try:
        yield
    finally:
        _NODE.reset(token)
    if own := [step for step in steps[start:] if step.name == f"{name}/{step.op}" and not step.is_named]:
        main = ([step for step in own if step.op not in _ASIDES and not step.op.endswith("Gradient")] or own)[-1]
        main.name, main.is_named = name, True


def add_step(
    op: str,
    inputs: Sequence[TranslatedTensor | None],
    outputs: Sequence[TranslatedTensor],
    domain: str = "",
    **attributes: Any,
) -> None:
    """For a node whose results the caller has typed."""
    step = PendingNode(op, list(inputs), list(outputs), attributes, f"{_NODE.get()}/{op}", domain)
    for output in outputs:
        output.name = step.name
    _BODY.get().steps.append(step)


def emit_several(op: str, count: int, *operands: Operand, **attributes: Any) -> list[TranslatedTensor]:
    peers = [each.dtype for each in operands[op == "Where" :] if isinstance(each, TranslatedTensor)]
    inputs = [
        each
        if each is None or isinstance(each, TranslatedTensor)
        else constant(each, INT64 if isinstance(each, list) else peers[0])
        for each in operands
    ]
    results = results_of(PendingNode(op, inputs, [], attributes, ""), count)
    # Floats keep their nodes, so that a gradient can reach the weights behind them.
    if all(each.value is not None and each.dtype.kind in "iub" for each in results):
        return [constant(each.value, each.dtype) for each in results]
    add_step(op, inputs, results, **attributes)
    return results


def emit(op: str, *operands: Operand, **attributes: Any) -> TranslatedTensor:
    return emit_several(op, 1, *operands, **attributes)[0]


def add(a: Operand, b: Operand) -> TranslatedTensor:
    return emit("Add", a, b)


def sub(a: Operand, b: Operand) -> TranslatedTensor:
    return emit("Sub", a, b)


def mul(a: Operand, b: Operand) -> TranslatedTensor:
    return emit("Mul", a, b)


def div(a: Operand, b: Operand) -> TranslatedTensor:
    return emit("Div", a, b)


def cast(x: TranslatedTensor, dtype: NumpyType) -> TranslatedTensor:
    return x if x.dtype == dtype else emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def reshape(x: TranslatedTensor, shape: TranslatedTensor | list[int]) -> TranslatedTensor:
    return emit("Reshape", x, cast(shape, INT64) if isinstance(shape, TranslatedTensor) else shape, allowzero=1)


def transpose(x: TranslatedTensor, axes: Sequence[int]) -> TranslatedTensor:
    return x if list(axes) == list(range(len(axes))) else emit("Transpose", x, perm=list(axes))


def unsqueeze(x: TranslatedTensor, *axes: int) -> TranslatedTensor:
    return emit("Unsqueeze", x, list(axes)) if axes else x


def pick(x: TranslatedTensor, index: int | list[int], axis: int = 0) -> TranslatedTensor:
    return emit("Gather", x, constant(index), axis=axis)


def part(x: TranslatedTensor, start: int, end: int = END) -> TranslatedTensor:
    return emit("Slice", x, [start], [end], [0])


def vector(*pieces: TranslatedTensor | int) -> TranslatedTensor:
    """Numbers and lists of them, joined as int64."""
    parts = [constant([each]) if isinstance(each, int) else cast(each, INT64) for each in pieces]
    parts = [each if each.dims is not None and each.rank == 1 else reshape(each, [-1]) for each in parts]
    return parts[0] if len(parts) == 1 else emit("Concat", *parts, axis=0)


def shape_of(x: TranslatedTensor) -> TranslatedTensor:
    if x.is_static:
        return constant(x.dims)
    if x.first:
        return pick(shape_of(x.first), [0, *range(2, x.rank), 1])
    shape = emit("Shape", x)
    if x.dims is not None:
        shape.outline = np.array([np.nan if size is None else size for size in x.dims], np.float64)
    return shape


def size_of(x: TranslatedTensor, axis: int) -> TranslatedTensor:
    return pick(shape_of(x), axis)


def filled(shape: TranslatedTensor, element: float, dtype: NumpyType) -> TranslatedTensor:
    return emit("Expand", constant(element, dtype), vector(shape))


def count_to(limit: TranslatedTensor) -> TranslatedTensor:
    return emit("Range", 0, cast(limit, INT64), 1)
