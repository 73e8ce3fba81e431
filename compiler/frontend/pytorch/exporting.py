"""Runs the exporter, and keeps the weights out of the ONNX model, so that they may be of any size, or absent."""

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from onnxscript import ir, opset23

from npulab.compiler.frontend.language.families import FAMILIES
from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.onnx.files import declaration
from npulab.compiler.frontend.onnx.wiring import with_nested
from npulab.compiler.frontend.pytorch.corrections import MISTRANSLATED
from npulab.compiler.frontend.pytorch.naming import module_path, name_nodes, name_outputs
from npulab.compiler.frontend.pytorch.tensors import dtype_of, to_array, to_tensor
from npulab.compiler.frontend.shapes import OpenShape, SizeRange
from npulab.compiler.graph import Weight
from npulab.compiler.graph.weights import Stored
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import TensorType
from npulab.simulator.units import ceil_div

OPSET = 23
"""The first in which attention is one node."""
_SPLITS = torch.ops.aten.split.Tensor, torch.ops.aten.split_with_sizes.default


def export_module(module: Any, example: Any, shapes: Mapping[str, OpenShape]) -> OnnxSource:
    arguments = by_parameter(module, example)
    dims = {name: _open_axes(shapes.get(name)) or None for name in arguments}
    with suggesting_checkpoint(module), evaluating(module):
        program = export(module, (), kwargs=arguments, dynamic_shapes=dims if any(dims.values()) else None)
    if any(_is_mistranslated(node) for node in program.exported_program.graph.nodes):
        with refusing(module), quiet():
            corrected = program.exported_program.run_decompositions(MISTRANSLATED)
        program = export(corrected, ())
    name_outputs(program)
    _name_tied_weights(program.model.graph.initializers, module)
    return source_of(program, type(module).__name__, module_path)


def _open_axes(shape: OpenShape) -> dict[int, Any]:
    return {axis: torch.export.Dim.DYNAMIC for axis, dim in enumerate(shape or ()) if isinstance(dim, SizeRange)}


def _is_mistranslated(node: Any) -> bool:
    if node.target not in MISTRANSLATED:
        return False
    arguments, named = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    return MISTRANSLATED[node.target](*arguments, **named) is not NotImplemented


def _name_tied_weights(initializers: Any, module: Any) -> None:
    """Give each tied weight its first name, as training does."""
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    for name, value in list(initializers.items()):
        if (first := first_names.get(id(value.const_value.raw), name)) not in initializers:
            value.name = first
        elif first != name:
            value.replace_all_uses_with(initializers[first])


def export(module: Any, arguments: tuple[Any, ...], **options: Any) -> Any:
    with refusing(module), quiet():  # its optimiser would fold weights, which then could not be shared by name
        options |= {"custom_translation_table": dict.fromkeys(_SPLITS, _split)}
        program = torch.onnx.export(module, arguments, opset_version=OPSET, optimize=False, verbose=False, **options)
    signature = program.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise InputError(f"the module changes {changed[0]!r} in place, which a compiled model cannot hand back")
    return program


def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    """Split by slices where the sizes are known. The exporter would make a sequence, which only the host can hold."""
    if isinstance(sizes, int) and sizes > 0 and isinstance(length := x.shape[dim], int):
        sizes = [sizes] * max(1, ceil_div(length, sizes))
    if not isinstance(sizes, Sequence) or not all(isinstance(size, int) for size in sizes):
        return opset23.SplitToSequence(x, sizes, axis=dim)
    return [opset23.Slice(x, [start], [end], [dim]) for start, end in pairwise(accumulate(sizes, initial=0))]


@contextmanager
def refusing(module: Any) -> Iterator[None]:
    """Turn whatever tracing raises into an `InputError`. It runs the user's code, which may fail in any way."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause: BaseException = error
        while type(cause).__module__.startswith("torch.onnx") and cause.__cause__:
            cause = cause.__cause__
        reason = next(filter(None, str(cause).splitlines()), type(cause).__name__)
        if missing := re.match(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", reason):
            remedy = "freeze the parameters before it" if "backward" in missing[1] else "compute it another way"
            reason = f"its op {missing[1]} has no form in ONNX; {remedy}"
        raise InputError(f"PyTorch cannot export {type(module).__name__}: {reason}") from error


@contextmanager
def suggesting_checkpoint(module: Any) -> Iterator[None]:
    """A language model that cannot be traced, as a mixture of experts cannot, may need no tracing."""
    try:
        yield
    except InputError as error:
        kind = getattr(getattr(module, "config", None), "model_type", None)
        if isinstance(kind, str) and kind in FAMILIES and type(module).__name__.endswith("ForCausalLM"):
            remedy = f"npulab builds {kind} itself: call save_pretrained(FOLDER), and give that folder as the model"
            error.args = (f"{error}\n  {remedy}",)
        raise


def source_of(program: Any, name: str, path_of: Callable[[Any], str]) -> OnnxSource:
    """Return an exported program as a source. `path_of` gives the path of the module of a traced node."""
    name_nodes(program, path_of)
    initializers = program.model.graph.initializers
    weights = {
        name: weight_of(getattr(value.const_value, "raw", value.const_value)) for name, value in initializers.items()
    }
    initializers.clear()
    model = ir.serde.serialize_model(program.model)
    for node in with_nested(model.graph.node):
        del node.metadata_props[:]
    model.graph.initializer.extend(starmap(declaration, weights.items()))
    return OnnxSource(model, name=name, held=weights)


def weight_of(tensor: Any) -> Weight:
    """Return a weight with a copy of a tensor's values, if it has any."""
    if isinstance(tensor, torch.Tensor) and tensor.is_meta:
        return Weight(TensorType(dtype_of(tensor), tuple(tensor.shape)))
    array = to_array(tensor) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)
    return Weight(TensorType.of(array), Stored(lambda: array))


def by_parameter(module: Any, example: Any) -> dict[str, Any]:
    """Return example inputs by the names of `forward`'s parameters, on the module's own device."""
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            signature.bind(**example)
            named = dict(example)
        else:
            named = signature.bind(*(example if isinstance(example, tuple | list) else [example])).arguments
    except TypeError as error:
        forward = f"{type(module).__name__}.forward({', '.join(signature.parameters)})"
        raise InputError(f"the inputs do not suit {forward}: {error}") from None
    device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)
    tensors = {name: value for name, value in named.items() if isinstance(value, np.ndarray | torch.Tensor)}
    return named | {name: to_tensor(value).to(device) for name, value in tensors.items()}


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def quiet() -> Iterator[None]:
    """Silence PyTorch, which warns of its own affairs, such as a missing torchvision, and logs what it then raises."""
    loggers = map(logging.getLogger, ("torch.onnx", "torch._subclasses.fake_tensor"))
    levels = {logger: logger.level for logger in loggers}
    try:
        for logger in levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
