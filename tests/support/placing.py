"""Graphs as text, built with memory directives, and ways to see where their tensors lie."""

import numpy as np

import npulab
from tests.support.builds import data_tasks, unoptimised


def built(text, memory=None, policy="packed", labels=None, **options):
    graph = npulab.parse_graph("\n".join(map(str.strip, text.splitlines())))
    directives = {"memory": memory or {}, "streams": {"labels": labels or {}}}
    return unoptimised(graph, memory=policy, directives=directives, **{"streams": "single"} | options)


def ops(model):
    return [task.op for task in data_tasks(model).values()]


def region_of(model, operand):
    return model.program.regions[operand.region]


def written(model, name):
    """The first result of that task."""
    return data_tasks(model)[name].writes[0]


def address(operand):
    return operand.region, operand.offset


def outputs(model, **inputs):
    """Of the second of two checked steps."""
    run = npulab.run(model, inputs or None, steps=2, jitter=1)
    assert run.summary["violations"] == []
    return run.outputs


def counting(*shape, dtype=np.float32):
    """Whole numbers of both signs."""
    return (np.arange(np.prod(shape)) % 61 - 30).reshape(shape).astype(dtype)
