"""Graphs taken by themselves, with no device."""

import textwrap
from functools import cache

import numpy as np

from npulab.compiler.graph.op import op_of
from npulab.compiler.ops.random import Random


def evaluate(graph, inputs):
    """Runs the kernels in order, each as a compiled model would store it. Random ops always draw the same."""
    values = {value: inputs[value.name] for value in graph.inputs}
    for node in graph.nodes:
        if node.output.weight:
            values |= {value: value.weight.load() for value in node.outputs}
        elif node.output not in values:
            types, operands = [value.type for value in node.outputs], [values[value] for value in node.inputs]
            context = {"rng": np.random.default_rng(0)} if isinstance(node.op, Random) else {}
            results = _stored(node.op).evaluate(node.name, node.absent, types, operands, **context)
            values.update(zip(node.outputs, results, strict=True))
    return {name: values[value] for name, value in graph.outputs.items()}


@cache
def _stored(op):
    return op_of(op.routine())


def code(graph_or_text):
    """The lines of a graph's text form, without their comments."""
    lines = textwrap.dedent(str(graph_or_text)).strip().splitlines()
    return [line.partition("  #")[0] for line in lines]
