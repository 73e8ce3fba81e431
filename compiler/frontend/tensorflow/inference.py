"""What can be known of an ONNX node's results: types by ONNX's rules, and small values by our own kernels."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx
from onnx import helper

from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.onnx.importer import Importer
from npulab.compiler.frontend.tensorflow.tensors import PendingNode, TranslatedTensor
from npulab.compiler.graph import ShapeError, UnsupportedError
from npulab.compiler.ops.storage import constant
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array

OPSET = 26
_DATA_INPUTS = {
    **dict.fromkeys(("Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape"), slice(1)),
    **dict.fromkeys(("Concat", "Add", "Sub", "Mul"), slice(None)),
}
"""The ops through which an unknown size can be followed as a NaN."""


def type_of(tensor: TranslatedTensor) -> onnx.TypeProto:
    type = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.dims)
    return helper.make_sequence_type_proto(type) if tensor.is_sequence else type


def results_of(step: PendingNode, count: int) -> list[TranslatedTensor]:
    given = {f"in{at}": tensor for at, tensor in enumerate(step.inputs) if tensor}
    names = [f"in{at}" if tensor else "" for at, tensor in enumerate(step.inputs)]
    node = helper.make_node(step.op, names, [f"out{at}" for at in range(count)], **step.attributes)
    results = _typed(node, given)
    for result in results:
        result.is_constant = all(tensor.is_constant for tensor in given.values()) and not step.op.startswith(
            ("Random", "Multinomial")
        )
    if step.op in ("Reshape", "Expand") and not results[0].is_static:
        _take_sizes(results[0], given["in1"], step.op)
    if all(each.is_small for each in results):
        _fold(node, given, results)
    return results


def _typed(node: onnx.NodeProto, given: dict[str, TranslatedTensor]) -> list[TranslatedTensor]:
    types = {name: type_of(tensor) for name, tensor in given.items()}
    data = {name: onnx.numpy_helper.from_array(each.value) for name, each in given.items() if each.value is not None}
    schema, opsets = onnx.defs.get_schema(node.op_type, OPSET), [helper.make_opsetid("", OPSET)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    except onnx.checker.ValidationError:
        dtypes = ", ".join(tensor.dtype.name for tensor in given.values())
        raise UnsupportedError(f"{node.op_type} cannot take {dtypes}") from None
    except onnx.shape_inference.InferenceError as error:
        shapes = ", ".join(str(list(each.dims)) for each in given.values() if each.dims is not None)
        raise ShapeError(f"{node.op_type} cannot take {shapes}: {str(error).rpartition('] ')[2]}") from None
    return [_tensor(inferred[name]) for name in node.output]


def _tensor(type: onnx.TypeProto) -> TranslatedTensor:
    is_sequence = type.HasField("sequence_type")
    tensor = (type.sequence_type.elem_type if is_sequence else type).tensor_type
    dims = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    if any(size is not None and size < 0 for size in dims):
        raise ShapeError(f"its result would have the shape {list(dims)}")
    has_dims = tensor.HasField("shape") and not is_sequence
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TranslatedTensor(dtype, dims if has_dims else None, is_sequence=is_sequence)


def _take_sizes(result: TranslatedTensor, shape: TranslatedTensor, op: str) -> None:
    if (sizes := shape.sizes) is not None and (op == "Reshape" or result.dims is not None):
        dims = result.dims or (None,) * len(sizes)
        if len(dims) == len(sizes):
            sizes = tuple(None if op == "Expand" and size == 1 else size for size in sizes)
            result.dims = tuple(size if dim is None else dim for dim, size in zip(dims, sizes, strict=True))


def _fold(node: onnx.NodeProto, given: dict[str, TranslatedTensor], results: Sequence[TranslatedTensor]) -> None:
    values = {name: tensor.value for name, tensor in given.items() if tensor.value is not None}
    if len(values) == len(given):
        for result, value in zip(results, _evaluate(node, values), strict=False):
            result.value = value
    elif results[0].dtype.kind == "i" and node.op_type == "Cast":
        results[0].outline = given["in0"].outline
    elif results[0].dtype.kind == "i" and node.op_type in _DATA_INPUTS:
        data = {name: given[name] for name in node.input[_DATA_INPUTS[node.op_type]]}
        if all(each.is_small for each in data.values()):
            values |= {name: _outline(tensor) for name, tensor in data.items()}
        for result, outline in zip(results, _evaluate(node, values) if len(values) == len(given) else (), strict=False):
            result.outline = outline
            result.value = None if np.isnan(outline).any() else outline.astype(result.dtype)


def _outline(tensor: TranslatedTensor) -> Array:
    if tensor.value is not None:
        return tensor.value.astype(np.float64)
    return np.full([*map(tensor.size_of, range(tensor.rank))], np.nan) if tensor.outline is None else tensor.outline


def _evaluate(node: onnx.NodeProto, values: dict[str, Array]) -> list[Array]:
    """What fails is left for the run to explain, since it may lie in a branch that is never taken."""
    scope = {name: constant(value, value.dtype) for name, value in values.items()}
    try:
        _importer().add([node], scope, node.output)
        return [weight.load() for name in node.output if (weight := scope[name].weight)]
    except InputError:
        return []


@cache
def _importer() -> Importer:
    return Importer(OnnxSource(onnx.ModelProto()), {"": OPSET})
