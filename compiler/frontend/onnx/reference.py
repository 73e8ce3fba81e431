"""Makes fallback nodes, with the output types that ONNX's own inference gives."""

from typing import Any

import onnx
from onnx import helper

from npulab.compiler.frontend.onnx.calls import MAX_STEERING_ELEMENTS, Call
from npulab.compiler.frontend.onnx.files import dtype_of
from npulab.compiler.graph import Node, ShapeError, UnsupportedError, Value, Weight
from npulab.compiler.ops.fallback import Fallback
from npulab.compiler.ops.views import reshape
from npulab.simulator.errors import some
from npulab.simulator.tensors import TensorType

_SCALAR_INPUTS = {"CumSum": [1], "OneHot": [1], "Range": [0, 1, 2], "Trilu": [1]}
"""Exporters often give these as vectors of one element, which runtimes accept and the library does not."""


def fall_back(call: Call) -> Node:
    for position in _SCALAR_INPUTS.get(call.op_type, ()):
        if (value := call.input(position)) and value.type.size == 1:
            call = call.with_input(position, reshape(value, ()))
    inputs = {f"in{position}": value for position, value in enumerate(call.inputs) if value}
    model = _model_of(call, inputs)
    results = _inferred(model, inputs)
    op = Fallback(call.op_type, model.SerializeToString(deterministic=True), results)
    try:
        op.evaluator  # noqa: B018 (fails now if the library lacks the op)
    except (NotImplementedError, RuntimeError, ImportError):
        raise UnsupportedError("neither npulab nor onnx.reference has a kernel for it") from None
    return op.node(*inputs.values())


def _model_of(call: Call, inputs: dict[str, Value]) -> onnx.ModelProto:
    version = call.version if call.domain else onnx.defs.onnx_opset_version()
    declared = onnx.defs.get_schema(call.op_type, version, call.domain).attributes
    names = ",".join(f"in{position}" if value else "" for position, value in enumerate(call.inputs)).rstrip(",")
    outputs = [f"out{position}" for position in range(call.outputs)]
    node = helper.make_node(call.op_type, names.split(",") if names else [], outputs, domain=call.domain)
    for key, value in sorted(call.attributes.items()):
        kind: Any = declared[key].type  # an empty list does not tell its own
        node.attribute.append(helper.make_attribute(key, _encoded(value), attr_type=kind.value))
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in inputs.items()
    ]
    graph = helper.make_graph(
        [node], call.op_type, typed, [helper.make_empty_tensor_value_info(name) for name in outputs]
    )
    opsets = {"": onnx.defs.onnx_opset_version(), call.domain: version}
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()])


def _encoded(value: Any) -> Any:
    return onnx.numpy_helper.from_array(value.load()) if isinstance(value, Weight) else value


def _inferred(model: onnx.ModelProto, inputs: dict[str, Value]) -> tuple[TensorType, ...]:
    """Infer from the types alone if that is enough, so that no weight is read without need."""
    if types := _static_outputs(model):
        return types
    informed = onnx.ModelProto()
    informed.CopyFrom(model)
    for name, value in inputs.items():
        if value.weight and value.type.size <= MAX_STEERING_ELEMENTS:
            informed.graph.initializer.append(onnx.numpy_helper.from_array(value.weight.load(), name))
    if types := _static_outputs(informed):
        return types
    unknown = [repr(value.name) for value in inputs.values() if not value.weight]
    if not unknown:
        probe = Fallback(model.graph.name, model.SerializeToString(), ())
        return tuple(
            map(TensorType.of, probe.compute(*(value.weight.load() for value in inputs.values() if value.weight)))
        )
    raise UnsupportedError(
        f"its output's shape depends on run-time values (it reads {some(unknown)}); only static shapes are supported"
    )


def _static_outputs(model: onnx.ModelProto) -> tuple[TensorType, ...] | None:
    try:
        outputs = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ShapeError(str(error).strip().rpartition("] ")[2]) from None
    types = []
    for output in outputs:
        if output.type.WhichOneof("value") is None:
            return None
        tensor = output.type.tensor_type
        dtype = dtype_of(tensor.elem_type, "its output")
        if not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            return None
        types.append(TensorType(dtype, tuple(dim.dim_value for dim in tensor.shape.dim)))
    return tuple(types)
