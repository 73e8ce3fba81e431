"""Graphs that exercise streams, and ways to look at their signals."""

import random

import numpy as np

import npulab
from npulab.simulator.program.tasks import Signal, Wait
from tests.support.builds import unoptimised

X = np.int32([1, 2])
ALTERNATING = {"*[02468]": "even", "*[13579]": "odd"}
SIDES = {"a*": "a", "b*": "b"}


def compiled(text, policy="auto", device="910B2", effort=1, **streams):
    """A task for each node of `text`, with `streams` as that section of the directives."""
    graph = npulab.parse_graph(text)
    return unoptimised(graph, streams=policy, device=device, effort=effort, directives={"streams": streams})


def run_checked(model, multiple, steps=2):
    """Runs a model whose one output must be that multiple of its input."""
    run = npulab.run(model, {model.inputs[0].name: X}, steps=steps, jitter=0)
    assert run.summary["violations"] == []
    assert [output.tolist() for output in run.outputs.values()] == [(multiple * X).tolist()]
    return run


def step_ns(model):
    summary = npulab.run(model, timing_only=True).summary
    assert summary["violations"] == []
    return summary["step_ns"][0]


def waits(model, signal=Signal.EVENT):
    """The id that each wait between two of the device's streams uses, by the wait's name."""
    tasks = (task for stream in model.program.streams for task in stream if isinstance(task, Wait))
    return {task.name: task.id for task in tasks if task.signal is signal and " -> " in task.name}


def chain(length, queued=False):
    """`v0` to `v{length - 1}`, each of which adds `x` to the one before. The last is `(length + 1) * x`."""
    source = ["fed = Input(type=i32[2])", "x = GetNext(fed)"] if queued else ["x = Input(type=i32[2])"]
    steps = [f"v{n} = Add(x, {f'v{n - 1}' if n else 'x'})" for n in range(length)]
    return "\n".join([*source, *steps, f"return v{length - 1}"])


def ladder(rungs):
    """Each `b` needs its `a`, and no `a` needs a `b`. The last `b` is `x` times the sum of 1 to `rungs + 1`."""
    lines = ["x = Input(type=i32[2])"]
    for n in range(rungs):
        a, b = (f"a{n - 1}", f"b{n - 1}") if n else "xx"
        lines += [f"a{n} = Add(x, {a})", f"b{n} = Add(a{n}, {b})"]
    return "\n".join([*lines, f"return b{rungs - 1}"])


def wide(layers, width, seed=0):
    """Layers of small kernels, each of which reads one or two random values of the layer before."""
    rng, lines, layer, unread = random.Random(seed), ["x = Input(type=f32[1024])"], ["x"], {}
    for depth in range(layers):
        earlier, layer = layer, [f"v{depth}_{place}" for place in range(width)]
        for name in layer:
            operands = rng.choices(earlier, k=rng.choice((1, 1, 2)))
            lines.append(f"{name} = {'Tanh' if len(operands) == 1 else 'Add'}({', '.join(operands)})")
            unread = {value: None for value in (*unread, name) if value not in operands}
    return "\n".join([*lines, f"return {', '.join(unread)}"])
