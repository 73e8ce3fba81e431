"""Small runs with schedules worth explaining."""

from dataclasses import replace

import pyarrow.compute as pc

import npulab

TWO_BRANCHES = """
    x = Input(type=f32[256,1024])
    w = Constant(weight=f32[1024,1024](...))
    left = MatMul(x, w)
    left_again = MatMul(left, w)
    right = Tanh(x)
    right_again = Erf(right)
    joined = Add(left_again, right_again)
    squashed = Sigmoid(joined)
    flipped = Neg(squashed)
    y = Relu(flipped)
    return y
"""


def timed(text=TWO_BRANCHES, **options):
    """Each node of the text is one task."""
    return npulab.run(npulab.parse_graph(text), timing_only=True, disable_passes="all", **options)


def on_two_streams():
    """The right branch has a stream of its own, which `joined` waits for."""
    return timed(directives={"streams": {"labels": {"right*": "side"}}}, memory_limit="none")


def trained(ranks=2, layers=6, **options):
    """An MLP whose buckets are each one layer's weights."""
    lines = ["h0 = Input(type=f32[4096,2048])"]
    for n in range(layers):
        lines += [f'w{n} = Constant(weight=f32[2048,2048](...), name="w{n}")', f"h{n + 1} = MatMul(h{n}, w{n})"]
    graph = npulab.parse_graph("\n".join([*lines, f"return h{layers}"]))
    return npulab.train(graph, ranks=ranks, timing_only=True, **{"steps": 2, "bucket_mb": 16} | options)


def with_column(run, name, values):
    tasks = run.tasks.set_column(run.tasks.column_names.index(name), run.tasks.field(name), values)
    return replace(run, trace=replace(run.trace, tasks=tasks))


def without_event(run, name):
    return replace(run, trace=replace(run.trace, tasks=run.tasks.filter(pc.field("name") != name)))
