"""`npulab.accuracy`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Unpack

from npulab.api.calls import simulating
from npulab.api.options import Options, Request, read_options
from npulab.api.simulating import Inputs, arrays_of
from npulab.api.sources import ModelLike, open_model, require_inputs, respelt, shaped_by, static_graph, traced_with
from npulab.api.stopwatch import progress
from npulab.compiler.build import build
from npulab.compiler.graph import Graph
from npulab.compiler.model import Model
from npulab.compiler.options import BuildOptions, ConstantLifetime, Precision
from npulab.compiler.passes.pipeline import fuse_kernels
from npulab.compiler.passes.precision import narrowed
from npulab.profiling.accuracy.blame import first_culprit, suspects, tensor_errors, trail
from npulab.profiling.accuracy.deviation import deviation
from npulab.profiling.accuracy.result import Accuracy, Trial
from npulab.profiling.accuracy.search import smallest_keep_list
from npulab.profiling.accuracy.tensors import Versions, compare_tensors, declares_narrow_floats, float32_outputs
from npulab.profiling.steps import step_times, step_trace
from npulab.profiling.values import made_up_in
from npulab.runtime.execution import execute
from npulab.runtime.feeds import Feed
from npulab.runtime.inputs import bind, made_up
from npulab.runtime.limits import require_host_memory
from npulab.runtime.runtime import Runtime
from npulab.simulator.conditions import Conditions
from npulab.simulator.device import Device
from npulab.simulator.errors import InputError
from npulab.simulator.tensors import Array


@simulating
def accuracy(
    model: ModelLike,
    inputs: Inputs | None = None,
    *,
    tolerance: float = 0.01,
    seed: int = 0,
    **options: Unpack[Options],
) -> Accuracy:
    """Compare every tensor with float32, and if an output misses `tolerance`, find the nodes to keep wide.

    An error is the largest difference over the tensor's largest magnitude. `precision` is `fp16` unless it is given.
    """
    request = read_options(options)
    if not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a number of at least 0, got {tolerance}")
    if seed < 0:
        raise InputError(f"the seed must not be negative, got {seed}")
    device, chosen = request.device, request.build_options(BuildOptions(precision=Precision.FP16))
    progress.info("reading the model")
    given = None if inputs is None else arrays_of(inputs)
    graph = _graph(model, given or {}, request)
    given = given and respelt(given, [graph])

    progress.info("running in float32")
    wide = build(graph, device, replace(chosen, precision=Precision.KEEP, keep_dtype=()))
    arrays = _inputs(wide, given, seed)
    wide_outputs, wide_ns = _simulate(wide, arrays, seed)
    versions = cache(partial(_versions, model=graph, options=chosen))
    fused = versions(graph).wide
    expected = float32_outputs(graph, versions, arrays, seed) if declares_narrow_floats(fused) else wide_outputs

    progress.info("comparing every tensor")
    compared = compare_tensors(graph, versions, arrays, seed)
    flat = [each for outer in compared for each in outer.with_inner()]
    trials = _Trials(graph, device, chosen, arrays, expected, seed)
    as_given = trials.keeping(())
    failed = [fused.outputs[name] for name, error in as_given.errors.items() if error > tolerance]
    candidates = suspects(flat)
    found = smallest_keep_list(candidates, lambda kept: trials.keeping(kept).error <= tolerance) if failed else None
    return Accuracy(
        model=graph.name,
        precision=chosen.precision.value,
        tolerance=tolerance,
        float32_step_ns=wide_ns,
        as_given=as_given,
        mended=trials.keeping(found) if found else None,
        culprit=first_culprit(trail(fused, compared, failed, tolerance), found),
        tensors=tuple(error for each in flat for error in tensor_errors(each)),
        trials=len(trials.done) - 1,
        made_up=made_up_in([wide], arrays if given is None else (), seed),
    )


def _versions(graph: Graph, model: Graph, options: BuildOptions) -> Versions:
    """Of `model`, or of a body in it."""
    if graph is not model:
        options = replace(options, constants=ConstantLifetime.MODEL)
    fused, policy = fuse_kernels(graph, options, is_part=graph is not model)
    return Versions(fused.graph, narrowed(fused.graph, policy))


def _graph(model: ModelLike, given: Mapping[str, Array], request: Request) -> Graph:
    source = open_model(model, traced_with(given, [model], request))
    if isinstance(source, Model):
        raise InputError("a compiled model has one precision, and no graph to compare it with; give its source model")
    given = respelt(given, [source])
    require_inputs([source], given, respelt(request.shapes, [source]))
    return static_graph(source, shaped_by(given, source, request), "accuracy")


def _inputs(model: Model, given: Mapping[str, Array] | None, seed: int) -> Mapping[str, Array]:
    if model.ranks > 1:
        raise InputError(f"accuracy runs a model on one rank, and {model.name!r} has collectives for {model.ranks}")
    require_host_memory([model])
    return made_up(model.inputs, seed) if given is None else bind(model.inputs, given)


def _simulate(model: Model, inputs: Mapping[str, Array], seed: int) -> tuple[Mapping[str, Array], int]:
    """The outputs and the time of one step."""
    with Runtime(model.device).load(model) as loaded:
        result = execute(
            loaded,
            [Feed(model, inputs)],
            timing_only=False,
            steps=1,
            seed=seed,
            conditions=Conditions(),
            on_step=lambda *_: None,
        )
    return result.outputs[0], step_times(step_trace(result.trace.tasks))[0]


@dataclass
class _Trials:
    """Compiles and simulates the model once for each keep-list, as `npulab run` would."""

    graph: Graph
    device: Device
    options: BuildOptions
    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]
    seed: int
    done: dict[frozenset[str], Trial] = field(default_factory=dict)

    def keeping(self, entries: Collection[str]) -> Trial:
        if (key := frozenset(entries)) not in self.done:
            progress.info("run %d in %s, with a keep-list of %d", len(self.done) + 1, self.options.precision, len(key))
            kept = (*self.options.keep_dtype, *sorted(key))
            model = build(self.graph, self.device, replace(self.options, keep_dtype=kept))
            outputs, step_ns = _simulate(model, self.inputs, self.seed)
            errors = {name: deviation(outputs[name], array).error for name, array in self.expected.items()}
            self.done[key] = Trial(kept, errors, step_ns)
        return self.done[key]
