"""Opens whatever the user gives as a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Protocol, TypeAlias

import onnx

from npulab.api.options import CompileOptions, build_options, outputs_of, shapes_of
from npulab.compiler.frontend.locate import locate, model_name
from npulab.compiler.frontend.onnx import OnnxSource, declared_inputs, import_onnx, read_onnx
from npulab.compiler.frontend.pytorch import is_module, read_module
from npulab.compiler.frontend.shapes import OpenShape, require_fixed
from npulab.compiler.frontend.signature import DeclaredInput, Parameter, bind_inputs
from npulab.compiler.graph import DynamicError, Graph, Value
from npulab.compiler.model import Model
from npulab.compiler.npum import is_compiled, read_model
from npulab.compiler.options import BuildOptions
from npulab.simulator.errors import InputError, some
from npulab.simulator.tensors import Shape


class Module(Protocol):
    """PyTorch's."""

    def named_parameters(self) -> Any: ...


ModelLike: TypeAlias = str | PathLike[str] | onnx.ModelProto | OnnxSource | Graph | Model | Module
Source: TypeAlias = OnnxSource | Graph


def open_model(
    model: ModelLike, options: CompileOptions | None = None, *, verify_weights: bool = True
) -> Source | Model:
    options = options or {}
    if is_module(model):
        return read_module(model, options.get("example_inputs"), shapes_of(options))
    if options.get("example_inputs") is not None:
        raise InputError("example inputs serve to trace a PyTorch module; for any other model, give input_shapes")
    if isinstance(model, Graph | Model | OnnxSource):
        return model
    if isinstance(model, onnx.ModelProto):
        return OnnxSource(model)
    if not isinstance(model, str | PathLike):
        raise InputError(
            f"a model is a path, an onnx.ModelProto, a PyTorch module, a Graph or a Model, not a {type(model).__name__}"
        )
    path = locate(model)
    if is_compiled(path):
        return read_model(path, verify_weights=verify_weights)
    return replace(read_onnx(path), name=model_name(model))


def open_each(
    models: Sequence[ModelLike], options: CompileOptions, *, verify_weights: bool = True
) -> list[Source | Model]:
    """A model that several ranks share is opened once."""
    if not models:
        raise InputError("the list of models is empty; give one for each rank")
    keys = [model if isinstance(model, str | PathLike) else id(model) for model in models]
    distinct = dict(zip(keys, models, strict=True))
    opened = {key: open_model(model, options, verify_weights=verify_weights) for key, model in distinct.items()}
    return [opened[key] for key in keys]


def traced_with(inputs: Any, models: Sequence[ModelLike], options: CompileOptions) -> CompileOptions:
    """With no example of its own, a module is traced with the inputs that it will be run on."""
    return {"example_inputs": inputs, **options} if inputs and any(map(is_module, models)) else options


def inputs_of(source: Source | Model) -> Sequence[DeclaredInput | Parameter | Value]:
    if isinstance(source, OnnxSource):
        return declared_inputs(source.model.graph)
    return source.parameters if isinstance(source, Model) else source.inputs


def input_names(source: Source | Model) -> list[str]:
    return [each.name for each in inputs_of(source)]


def static_graph(source: Source, shapes: Mapping[str, OpenShape], options: CompileOptions, what: str) -> Graph:
    """For `what` knows no gears, and no dynamic execution."""
    chosen = build_options(options, BuildOptions())
    if chosen.gearing or chosen.asks_for_host:
        raise InputError(f"{what} needs fixed shapes, and takes no options for gears or dynamic execution")
    try:
        return graph_of(source, require_fixed(shapes, what), outputs_of(options))
    except DynamicError as error:
        raise InputError(f"{what} needs a model whose shapes are all known, but {error}") from None


def graph_of(source: Source, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> Graph:
    if isinstance(source, OnnxSource):
        return import_onnx(source, shapes, outputs)
    bind_inputs([DeclaredInput(value.name, value.dtype, value.shape) for value in source.inputs], shapes, ())
    values = {value.name: value for value in source.readers} | dict(source.outputs)
    if missing := [name for name in outputs if name not in values]:
        raise InputError(f"nothing in the graph gives {some(map(repr, missing))}")
    return replace(source, outputs={name: values[name] for name in outputs}) if outputs else source


def as_list(one_or_many: object) -> Sequence[Any]:
    return one_or_many if isinstance(one_or_many, list | tuple) else [one_or_many]
