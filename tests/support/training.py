"""A multilayer perceptron, the same one trained by hand in NumPy, and ways to read a training run."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from npulab.profiling.run.collectives import collectives_in
from npulab.profiling.run.selection import select
from npulab.simulator.trace.rows import task_rows
from tests.support.onnx_models import floats, onnx_model


def mlp_weights(layers=2, width=8):
    shapes = {f"{kind}{n}": shape for n in range(layers) for kind, shape in (("w", (width, width)), ("b", (width,)))}
    return {name: floats(*shape, seed=seed) / width**0.5 for seed, (name, shape) in enumerate(shapes.items())}


def mlp(layers=2, width=8, weights=None):
    """`h{n+1} = tanh(h{n} @ w{n} + b{n})`, from `x`. Layer n's nodes are `product{n}`, `sum{n}` and `tanh{n}`."""
    nodes = "".join(
        f"[product{n}] p{n} = MatMul({f'h{n}' if n else 'x'}, w{n})\n"
        f"[sum{n}] s{n} = Add(p{n}, b{n})\n[tanh{n}] h{n + 1} = Tanh(s{n})\n"
        for n in range(layers)
    )
    text = f"mlp (float[N, {width}] x) => (float[N, {width}] h{layers}) {{ {nodes} }}"
    return onnx_model(text, **(weights or mlp_weights(layers, width)))


def batch_of(rows=8, width=8):
    return {"x": floats(rows, width, seed=100), "target": floats(rows, width, seed=101)}


def forward(weights, x):
    """Every layer's input, and then the output."""
    hidden = [x.astype(np.float64)]
    for n in range(len(weights) // 2):
        hidden.append(np.tanh(hidden[-1] @ weights[f"w{n}"] + weights[f"b{n}"]))
    return hidden


def loss_and_gradients(weights, batch):
    """Cross-entropy for integer targets, and the mean squared error for others."""
    hidden, target = forward(weights, batch["x"]), batch["target"]
    if target.dtype.kind == "i":
        odds = np.exp(hidden[-1]) / np.exp(hidden[-1]).sum(1, keepdims=True)
        chosen = np.eye(odds.shape[1])[target]
        loss, grad = -np.log(odds[chosen == 1]).mean(), (odds - chosen) / len(target)
    else:
        loss, grad = np.mean((hidden[-1] - target) ** 2), 2 * (hidden[-1] - target) / target.size
    grads = {}
    for n in reversed(range(len(weights) // 2)):
        grad = grad * (1 - hidden[n + 1] ** 2)
        grads |= {f"w{n}": hidden[n].T @ grad, f"b{n}": grad.sum(0)}
        grad = grad @ weights[f"w{n}"].T
    return loss, grads


def descend(weights, batch, lr, steps=1, frozen=()):
    """Plain gradient descent: the last weights, and each step's loss."""
    losses = []
    for _ in range(steps):
        loss, grads = loss_and_gradients(weights, batch)
        weights = {name: weight - lr * grads[name] * (name not in frozen) for name, weight in weights.items()}
        losses.append(loss)
    return weights, losses


def assert_same_weights(actual, expected, atol=2e-6):
    assert sorted(actual) == sorted(expected)
    for name, weight in expected.items():
        assert actual[name].shape == weight.shape, name
        np.testing.assert_allclose(actual[name], weight, rtol=0, atol=atol, err_msg=name)


def rows_of(run, rank=0, step=0, **columns):
    """The tasks that have the given values, in the order that they started."""
    tasks = run.tasks
    for column, value in {"rank": select(run).stand_in(rank), "step": step, **columns}.items():
        tasks = tasks.filter(pc.field(column) == value)
    return tasks.sort_by([("start_ns", "ascending"), ("task", "ascending")]).to_pylist()


def mark_times(run, rank=0, step=0):
    return {row["log_id"]: row["start_ns"] for row in rows_of(run, rank, step, kind="mark")}


def writes_of(run, task):
    return run.accesses.filter((pc.field("task") == task["task"]) & pc.field("write")).to_pylist()


def sent_bytes(run):
    """The sizes of rank 0's whole buffers in the first step, added up for each kind of exchange."""
    sizes = Counter()
    for collective in collectives_in(task_rows(run.tasks.filter((pc.field("rank") == 0) & (pc.field("step") == 0)))):
        sizes[str(collective.exchange)] += collective.nbytes
    return dict(sizes)
