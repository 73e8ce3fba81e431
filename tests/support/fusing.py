"""Small models through the fusion passes."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

import npulab
from npulab.api.options import Request
from npulab.api.sources import open_model, static_graph
from npulab.compiler.ops.instructions import counted
from npulab.compiler.ops.storage import Source
from npulab.compiler.passes.pipeline import optimise
from npulab.simulator.program.work import OpClass
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs


def model_of(inputs, lines, outputs="y", **weights):
    """`lines` are ONNX text. Each node is named after its output, and a Python float becomes a float32 scalar."""
    weights = {name: np.float32(value) if isinstance(value, float) else value for name, value in weights.items()}
    model = onnx_model(f"g ({inputs}) => ({outputs}) {{ {lines.replace(';', ' ')} }}", **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def fused(source, **options):
    """The graph after the fusion passes alone."""
    disabled = ("layouts", *options.pop("disable_passes", ()))
    request = Request()
    graph = static_graph(open_model(source), request, "the test")
    return optimise(graph, request.build_options(disable_passes=disabled, **options)).graph


def outline(graph):
    """A line for each node that is not a source, with its op as the profiler names it and without attributes."""
    nodes = (node for node in graph.nodes if not isinstance(node.op, Source))
    return [f"{node.output.name} = {node.op.type_name}({', '.join(v.name for v in node.inputs)})" for node in nodes]


def op_types(graph):
    return [node.op.type_name for node in graph.nodes if not isinstance(node.op, Source)]


def assert_agrees_with_onnx_runtime(source, tolerance=1e-5, **options):
    model = npulab.compile(source, **options)
    types = enumerate((port.name, port.operand.type) for port in model.inputs)
    inputs = {name: floats(*type.shape, seed=seed + 1).astype(type.dtype) for seed, (name, type) in types}
    assert_close(npulab.run(model, inputs).outputs, runtime_outputs(source, inputs), tolerance)
    return model


def assert_fuses(source, expected):
    assert outline(fused(source)) == expected
    assert_agrees_with_onnx_runtime(source)


def assert_declines(name, source):
    """The pass called `name` leaves the model alone, and whatever the others do to it is right."""
    assert not assert_agrees_with_onnx_runtime(source).rewrites[name]


@contextmanager
def attention_work():
    """Collects the work of the attention kernels that are compiled inside, by op. A training run keeps no model."""
    found = {}

    def note(work):
        found.update({work.op_type: work} if work.op_class is OpClass.ATTENTION else {})
        return counted(work)

    with patch("npulab.compiler.build.jobs.kernels.counted", note):
        yield found
