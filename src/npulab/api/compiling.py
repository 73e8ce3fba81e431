"""`npulab.compile`."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Unpack

from npulab.api.options import CompileOptions, build_options, device_of, outputs_of, require_known, shapes_of
from npulab.api.sources import ModelLike, Source, open_model, respelt, static_graph
from npulab.api.stages import Stages
from npulab.api.stopwatch import Stopwatch
from npulab.compiler.build import build
from npulab.compiler.dynamic import build_for_shapes
from npulab.compiler.frontend.onnx import OnnxSource, Selection
from npulab.compiler.frontend.shapes import OpenShape, fixed
from npulab.compiler.frontend.tensorflow import TensorFlowSource
from npulab.compiler.model import Model
from npulab.compiler.options import BuildOptions
from npulab.compiler.stages import Observer, unobserved
from npulab.profiling.checker import Verdict
from npulab.profiling.checker.findings import CheckError
from npulab.profiling.models import check_model
from npulab.profiling.run import Run
from npulab.simulator.errors import InputError, ScheduleError, some


def compile(model: ModelLike, example: Any = None, /, **options: Unpack[CompileOptions]) -> Model:
    """Compile and check a model: a path, `hf://OWNER/REPO/PATH`, an `onnx.ModelProto`, a `Graph` or a PyTorch module.

    A module is traced with `example`, or `example_inputs`: a tensor, a tuple of them, or a mapping by name.
    A `.npum` file is opened and checked. The options are those of the command line: `device`, `input_shapes`,
    `outputs`, `precision`, `keep_dtype`, `disable_passes`, `streams`, `memory`, `memory_limit`, `effort`, `directives`,
    `constants`, `fallback`, `fp_point`, `bp_point`, `dynamic_batch_size`, `dynamic_image_size`, `dynamic_dims`,
    `hybrid`, `static_ops` and `allow_tensorflow`.
    """
    return compile_observed(model, Stages(), options if example is None else {**options, "example_inputs": example})


def compile_observed(model: ModelLike, observe: Observer, options: CompileOptions) -> Model:
    require_known(options)
    watch = Stopwatch()
    with watch.phase("load", "reading the model"):
        source = open_model(model, options)
    compiled = compile_source(source, shapes_of(options), options, watch, observe)
    with watch.phase("check", "checking the schedule"):
        require_pass(check_model(compiled))
    observe("check", None)
    return compiled


def compile_source(
    source: Source | Model,
    shapes: Mapping[str, OpenShape],
    options: CompileOptions,
    watch: Stopwatch,
    observe: Observer = unobserved,
) -> Model:
    if isinstance(source, Model):
        _require_same_options(source, options)
        return source
    device, chosen = device_of(options), build_options(options, BuildOptions())
    with watch.phase("compile", "compiling"):
        if isinstance(source, TensorFlowSource):
            shapes, allowed = respelt(shapes, [source]), options.get("allow_tensorflow", False)
            selection = source.select(shapes, outputs_of(options), allow_tensorflow=allowed)
            return replace(build_for_shapes(selection, shapes, device, chosen, observe), pipeline=selection.pipeline)
        if isinstance(source, OnnxSource):
            return build_for_shapes(Selection(source, outputs_of(options)), shapes, device, chosen, observe)
        graph = static_graph(source, shapes, options, "a graph that is not an ONNX model")
        observe("import", graph)
        return build(graph, device, chosen, observe)


def require_pass(verdict: Verdict) -> None:
    if not verdict.passed:
        raise CheckError(verdict.violations)


def require_pass_of_run(run: Run) -> None:
    if violations := run.summary["violations"]:
        raise ScheduleError(f"the run broke its schedule: {some(violations)}")


def _require_same_options(model: Model, options: CompileOptions) -> None:
    """Options cannot change a compiled model, and are never ignored."""
    wanted, built = asdict(build_options(options, model.options)), asdict(model.options)
    inputs, shapes = {each.name: each.shape for each in model.parameters}, respelt(shapes_of(options), [model])
    if model.gears or model.host:  # a fixed shape chooses what to run
        shapes = {name: shape for name, shape in shapes.items() if name not in inputs or fixed(shape) is None}
    outputs = model.host.body.outputs if model.host else [port.name for port in model.outputs]
    differs = {name: wanted[name] != built[name] for name in wanted} | {
        "fallback": not wanted["fallback"] and bool(model.fallback),
        "device": device_of(options, model.device) != model.device,
        "input shapes": any(inputs.get(name) != shape for name, shape in shapes.items()),
        "outputs": outputs_of(options) not in ([], list(outputs)),
    }
    if changed := [name.replace("_", " ") for name, different in differs.items() if different]:
        raise InputError(
            f"{model.name!r} is already compiled; to change its {' and '.join(changed)}, compile its source again"
        )
