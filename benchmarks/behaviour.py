"""Shows that a refactoring has changed nothing: the same tables, figures and values for a spread of models.

python -m benchmarks.behaviour FOLDER

Where the folder does not exist, today's results are stored in it. Where it does, they are compared with those there.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq

import npulab
from examples.transformer import transformer
from tests.support.onnx_models import LIGHT_NETWORKS

RNG = np.random.default_rng(0)


def model(text, **weights):
    built = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "npulab": 1]> {text}')
    for name, shape in weights.items():
        built.graph.initializer.append(onnx.numpy_helper.from_array(RNG.random(shape, np.float32) / 8, name))
    return built


TOWERS = model(
    """towers (float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, u)  b = Tanh(x)  c = Softmax(a)  d = MatMul(b, v)  e = Add(c, d)  y = Relu(e) }""",
    u=(64, 64),
    v=(64, 64),
)
SIZED = model(
    """sized (float[n, 8] x) => (float[k] y) {
        a = MatMul(x, w)  top = ReduceMean<keepdims=0>(a)  large = Greater(a, top)  flat = Flatten<axis=0>(large)
        axes = Constant<value_ints=[0]>()  mask = Squeeze(flat, axes)  kept = Compress(a, mask)  y = Exp(kept) }""",
    w=(8, 8),
)
LOOP = model(
    """loop (float[4, 8] x) => (float[4, 8] y) {
        trips = Constant<value_int=3>()
        y = Loop(trips, , x) <body = body (int64 i, bool on, float[4, 8] h) => (bool still, float[4, 8] g) {
            still = Identity(on)  p = MatMul(h, w)  top = ReduceMax<keepdims=0>(p)  mean = ReduceMean<keepdims=0>(h)
            rises = Greater(top, mean)
            g = If(rises) <then_branch = up () => (float[4, 8] t) { t = Tanh(p) },
                else_branch = down () => (float[4, 8] e) { e = Neg(p) }> }> }""",
    w=(8, 8),
)
STAGES = [
    model("first (float[4, 8] x) => () { h = MatMul(x, u)  [send] = npulab.Send<source=0, target=1>(h) }", u=(8, 8)),
    model(
        "last () => (float[4, 8] y) { h = npulab.Recv<source=0, target=1, shape=[4, 8]>()  y = MatMul(h, v) }", v=(8, 8)
    ),
]


def stored_and_run(source, inputs=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        npulab.compile(source, **options).save(file := Path(folder, "model.npum"))
        return npulab.run(file, inputs, steps=2)


def network(name, **options):
    return npulab.run(LIGHT_NETWORKS / f"light_{name}.onnx", timing_only=True, **options)


ROWS = {"x": RNG.random((4, 64), np.float32)}
CASES = {
    "static": lambda: stored_and_run(TOWERS, ROWS, input_shapes="x:4,64"),
    "geared": lambda: stored_and_run(TOWERS, ROWS, input_shapes="x:-1,64", dynamic_batch_size="2,4"),
    "dynamic": lambda: stored_and_run(SIZED, {"x": ROWS["x"][:, :8]}, input_shapes="x:1~8,8"),
    "loop": lambda: stored_and_run(LOOP),
    "inception": lambda: network("inception_v1", precision="fp16"),
    "baseline": lambda: network("squeezenet", streams="engine", memory="blocks"),
    "limited": lambda: network("inception_v1", memory_limit="1x", device="310P3"),
    "ranks": lambda: npulab.train(TOWERS, input_shapes="x:4,64", ranks=4, steps=2, optimizer="adamw", bucket_mb=0),
    "pipeline": lambda: npulab.train(STAGES, steps=2, jitter=1),
    "transformer": lambda: npulab.train(
        transformer(), ranks=16, loss="cross-entropy", precision="bf16", timing_only=True
    ),
}


def differences(stored, made):
    """A later run may have more keys and columns."""
    old, new = map(npulab.Run.load, (stored, made))
    for key in old.summary.keys() - {"wall_s", "format"}:
        if old.summary[key] != new.summary.get(key):
            yield f"summary[{key!r}]"
    for name in ("tasks", "accesses", "steps"):
        before, after = getattr(old, name), getattr(new, name)
        columns = pq.read_schema(stored / f"{name}.parquet").names
        yield from (f"{name}[{column!r}]" for column in columns if not before[column].equals(after[column]))
    for name in ("rank_outputs", "rank_weights"):
        for rank, (before, after) in enumerate(zip(getattr(old, name), getattr(new, name), strict=True)):
            yield from (f"{name}[{rank}][{key!r}]" for key in before if not np.array_equal(before[key], after[key]))


def main(folder):
    is_stored, changed = folder.exists(), False
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            case().save(place := Path(scratch) if is_stored else folder / name)
            found = list(differences(folder / name, place))
        print(f"{name:12}", ", ".join(found) or ("unchanged" if is_stored else "stored"))
        changed |= bool(found)
    return int(changed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
