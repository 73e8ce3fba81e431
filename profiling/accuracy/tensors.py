"""Runs a graph in float32 and in a precision mode side by side, and compares every tensor.

The kernels and weights are those that the device runs. Layouts, streams and memory, which change no value, are left
out, so that each tensor can be seen before its bytes are used again.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npulab.compiler.graph import Graph, Node, Value
from npulab.compiler.ops.fallback import Fallback
from npulab.compiler.ops.random import Random
from npulab.compiler.ops.storage import Input, Source, Variable
from npulab.compiler.ops.views import View
from npulab.compiler.passes.precision.casts import Retyped
from npulab.profiling.accuracy.deviation import MASKED, Deviation, deviation
from npulab.simulator.tensors import Array, TensorType, is_float


@dataclass(frozen=True)
class Compared:
    node: Node
    """Of the float32 graph."""
    types: tuple[TensorType, ...]
    """Those of its outputs in the precision mode."""
    outputs: tuple[Deviation, ...]
    own_error: float
    """What is left of the error when the node is given the float32 run's operands: its own doing."""
    too_large: tuple[str, float] | None
    """The name and magnitude of a float32 operand that lies beyond the dtype in which the node reads it."""


@dataclass(frozen=True)
class _Evaluated:
    node: Node
    operands: Sequence[Array]
    results: Sequence[Array]


def compare_tensors(graph: Graph, retyped: Retyped, inputs: Mapping[str, Array], seed: int) -> Iterator[Compared]:
    """Both runs go in step, so that neither holds more than its live tensors."""
    narrow_run = _evaluate(retyped.graph, inputs, seed, widened=False)
    for wide in _evaluate(graph, inputs, seed, widened=True):
        if isinstance(wide.node.op, View):
            continue
        counterpart = retyped.nodes[wide.node]
        narrow = next(evaluated for evaluated in narrow_run if evaluated.node is counterpart)
        types = tuple(value.type for value in counterpart.outputs)
        outputs = tuple(map(deviation, narrow.results, wide.results))
        rounded = list(map(_as_read, wide.operands, narrow.operands, counterpart.inputs))
        alone = _results(counterpart, rounded, types, seed) if wide.node in retyped.narrow else wide.results
        own_error = max((each.error for each in map(deviation, alone, wide.results)), default=0)
        operands = zip(wide.node.inputs, map(deviation, rounded, wide.operands), strict=True)
        too_large = next(((value.name, lost.largest) for value, lost in operands if lost.overflows), None)
        yield Compared(wide.node, types, outputs, own_error, too_large)


def _as_read(wide: Array, narrow: Array, operand: Value) -> Array:
    """An operand with no error but that of its own rounding. A weight has no other, and a mask saturates."""
    if operand.weight:
        return narrow
    if not is_narrow(operand.type):
        return wide
    with np.errstate(all="ignore"):
        return np.where(wide <= MASKED, narrow, wide.astype(operand.dtype))


def declares_narrow_floats(graph: Graph) -> bool:
    return any(is_narrow(value.type) for value in graph.readers)


def float32_outputs(graph: Graph, inputs: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """For a model that declares 16-bit floats itself, and so has no float32 run on the device."""
    returned = set(graph.outputs.values())
    arrays = {value: _stored(value, inputs) for value in returned if isinstance(value.op, Source)}
    for evaluated in _evaluate(graph, inputs, seed, widened=True):
        results = zip(evaluated.node.outputs, evaluated.results, strict=True)
        arrays.update((value, array) for value, array in results if value in returned)
    return {name: arrays[value] for name, value in graph.outputs.items()}


def _evaluate(graph: Graph, inputs: Mapping[str, Array], seed: int, widened: bool) -> Iterator[_Evaluated]:
    """If `widened`, even the tensors that the model declares as 16-bit floats are float32."""
    arrays: dict[Value, Array] = {}
    unread = Counter(value for node in graph.nodes for value in node.inputs)
    for node in graph.nodes:
        if isinstance(node.op, Source):
            continue
        operands = [arrays[value] if value in arrays else _stored(value, inputs) for value in node.inputs]
        types = [value.type for value in node.outputs]
        if widened and not isinstance(node.op, Fallback):
            types = [type.with_dtype(np.float32) if is_narrow(type) else type for type in types]
        results = _results(node, operands, types, seed)
        unread.subtract(node.inputs)
        arrays.update(zip(node.outputs, results, strict=True))
        for value in (*node.inputs, *node.outputs):
            if not unread[value]:
                arrays.pop(value, None)
        yield _Evaluated(node, operands, results)


def is_narrow(type: TensorType) -> bool:
    return is_float(type.dtype) and type.dtype.itemsize == 2


def _stored(value: Value, inputs: Mapping[str, Array]) -> Array:
    if isinstance(value.op, Input):
        return inputs[value.name]
    weight = value.op.initial if isinstance(value.op, Variable) else value.weight
    assert weight, f"{value} is neither computed nor stored"
    return weight.load()


def _results(node: Node, operands: Sequence[Array], types: Sequence[TensorType], seed: int) -> Sequence[Array]:
    op = node.op
    if isinstance(op, Fallback):  # onnx.reference insists on the declared dtypes
        operands = [array.astype(value.dtype) for array, value in zip(operands, node.inputs, strict=True)]
    if isinstance(op, Random):
        rng = np.random.default_rng([seed, zlib.crc32(f"{node.name} {op.seed}".encode()), 0, 0])  # rank 0, step 0
        return op.evaluate(node.name, node.absent, types, operands, rng=rng)
    return op.evaluate(node.name, node.absent, types, operands)
