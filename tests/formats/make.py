"""Stores a file of each kind in the working folder, and in `recorded/` what this version of npulab says of it.

A release that brings a new format runs this once, in an empty folder. `1/` was made by commit 99f532e.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf

import npulab
from npulab.profiling.diff.outline import outline
from npulab.profiling.diff.snapshot import format_snapshot
from tests.formats.facts import model_facts, run_facts

RNG = np.random.default_rng(0)


def eighths(*shape):
    """Their sums and products are exact, in whatever order a machine takes them."""
    return np.float32(RNG.integers(-8, 9, shape) / 8)


def model(text, **weights):
    built = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "npulab": 1]> {text}')
    built.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    return built


def floats(*shape):
    return {"x": [eighths(*shape).tolist(), "float32"]}


TOWERS = model(
    """towers (float[n, 4] x) => (float[n, 4] y) {
        [left] a = MatMul(x, u)  [side] b = Abs(x)  [right] c = MatMul(b, v)  [sum] d = Add(a, c)  y = Relu(d) }""",
    u=eighths(4, 4),
    v=eighths(4, 4),
)
IMAGES = model(
    """images (float[1, 2, 4, 4] x, int64[2] ids) => (float[1, 2, 2, 2] y, float[4, 4] z, float[4, 2] far) {
        [conv] a = Conv<pads=[1, 1, 1, 1]>(x, w)  [pool] y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a)
        [lookup] b = Gather(table, ids)  [minus] c = Neg(b)  [kept] d = Abs(b)  [join] z = Concat<axis=0>(c, d)
        [clip] e = Clip(b, , top)  [turn] far = Transpose(e) }""",
    w=eighths(2, 2, 3, 3),
    table=eighths(5, 4),
    top=np.array(0.5, np.float32),
)
WIDE = model(
    """wide (int64[2] ids) => (float[2, 64] y, float[2, 64] z) {
        y = Gather(table, ids)  size = Constant<value_ints=[64, 64]>()
        ones = ConstantOfShape<value=float[1] {1}>(size)  z = MatMul(y, ones) }""",
    table=np.pad(eighths(2, 64), [(0, 37), (0, 0)]) + np.pad(np.float32([[1e6]]), [(38, 0), (0, 63)]),
)
SIZED = model(
    """sized (float[n, 4] x, float[2, 4] fixed) => (float[k] y, float[2, 4] z) {
        p = MatMul(fixed, w)  q = Relu(p)  r = MatMul(q, w)  s = Neg(r)
        a = MatMul(x, w)  top = ReduceMax<keepdims=0>(s)  small = Less(a, top)  flat = Constant<value_ints=[-1]>()
        mask = Reshape(small, flat)  y = Compress(a, mask)  most = ReduceMax<keepdims=0>(a)  over = Greater(most, top)
        z = If(over) <then_branch = up () => (float[2, 4] t) { t = Add(s, most) },
            else_branch = down () => (float[2, 4] e) { e = Abs(s) }> }""",
    w=eighths(4, 4),
)
LOOP = model(
    """loop (float[2, 4] x) => (float[2, 4] y, float[3, 2, 4] all) {
        trips = Constant<value_int=3>()
        y, all = Loop(trips, , x) <body = body (int64 i, bool on, float[2, 4] h)
                => (bool still, float[2, 4] g, float[2, 4] seen) {
            still = Identity(on)  p = MatMul(h, w)  top = ReduceMax<keepdims=0>(p)
            least = ReduceMin<keepdims=0>(h)  rises = Greater(top, least)
            wide = Cast<to=11>(h)  size = Abs(wide)  seen = Cast<to=1>(size)
            g = If(rises) <then_branch = up () => (float[2, 4] t) { t = Relu(p) },
                else_branch = down () => (float[2, 4] e) { e = Neg(p) }> }> }""",
    w=eighths(4, 4),
)
RANKS = model(
    """ranks (float[2, 4] x) => (float[4, 4] y) {
        a = MatMul(x, w)  b = npulab.AllReduce<groups=[0, 1]>(a)  c = npulab.Broadcast<groups=[0, 1], root=1>(b)
        y = npulab.AllGather<groups=[0, 1]>(c) }""",
    w=eighths(4, 4),
)
NARROW = {
    "streams": {"signal": "notify", "max_streams": 8, "labels": {"pool": "side"}},
    "kernels": {"deterministic": ["lookup"], "blocking": ["conv"]},
    "memory": {
        "clears": "separate",
        "compare_weights": True,
        "nodes": {"pool": {"workspaces": [512], "fixed": True}, "turn": {"output_pool": "svm"}},
    },
}
BASELINE = {"streams": "engine", "constants": "runtime", "fp_point": "left", "bp_point": "right"}
JOINED = {"disable_passes": ["elementwise"], "directives": {"streams": {"super_kernels": {"*": "all"}}}}
IDS = {"ids": [[1, 0], "int64"]}
GEARS = {"input_shapes": "x:-1,4", "dynamic_batch_size": "1,2"}
MODELS = {
    "static": (TOWERS, [floats(2, 4)], {"input_shapes": "x:2,4", "memory": "blocks", **BASELINE}),
    "geared": (TOWERS, [floats(1, 4), floats(2, 4)], {**GEARS, "effort": 2, "memory_limit": "2x"}),
    "hybrid": (TOWERS, [floats(2, 4), floats(3, 4)], {**GEARS, "hybrid": True}),
    "joined": (
        TOWERS,
        [floats(2, 4)],
        {"input_shapes": "x:2,4", "precision": "cube", "memory_limit": "1MiB", **JOINED},
    ),
    "dynamic": (SIZED, [floats(3, 4) | {"fixed": floats(2, 4)["x"]}], {"input_shapes": "x:1~8,4", "static_ops": 2}),
    "loop": (LOOP, [floats(2, 4)], {"streams": "engine"}),
    "collectives": (RANKS, [floats(2, 4)], {"device": "device.toml", "fallback": False}),
    "narrow": (IMAGES, [floats(1, 2, 4, 4) | IDS], {"precision": "fp16", "keep_dtype": ["kept"], "directives": NARROW}),
    "separate": (WIDE, [IDS], {"precision": "fp16", "directives": {"memory": {"weight_files": "separate"}}}),
    "combined": (WIDE, [IDS], {"device": "310P3", "directives": {"memory": {"weight_files": "combined"}}}),
    "tensorflow": ("graph.pb", [{"next": floats(2, 2)["x"]}], {"allow_tensorflow": True}),
}


def piped_graph():
    with tf.Graph().as_default() as graph:
        batches = tf.data.Dataset.from_tensor_slices(eighths(4, 2)).batch(2, drop_remainder=True)
        batch = tf.compat.v1.data.make_one_shot_iterator(batches).get_next("next")
        tf.nn.relu(tf.matmul(batch, eighths(2, 2)), "y")
    return graph.as_graph_def().SerializeToString()


def command(words):
    subprocess.run([sys.executable, "-m", "npulab", *words.split()], check=True)


def record(name, facts):
    Path("recorded", f"{name}.json").write_text(json.dumps(facts, indent=1) + "\n", encoding="utf-8")


def main():
    Path("recorded").mkdir()
    Path("device.toml").write_text('format = 1\nextends = "910B2"\n\n[cores]\ncube = 12\n\n[links]\npeer_gb_s = 14\n')
    Path("graph.pb").write_bytes(piped_graph())
    onnx.save(TOWERS, "towers.onnx")
    for name, (source, inputs, options) in MODELS.items():
        npulab.compile(source, **options).save(f"{name}.npum")
        record(name, model_facts(Path(f"{name}.npum"), inputs))
    command("atc --model=towers.onnx --framework=5 --output=atc --soc_version=Ascend310P3 --input_shape=x:2,4")
    record("atc", model_facts(Path("atc.npum"), [floats(2, 4)]))
    command("run towers.onnx --input-shape x:2,4 --out run")
    command("train towers.onnx --input-shape x:2,4 --ranks 2 --steps 2 --optimizer adamw --out trained")
    for name in ("run", "trained"):
        record(name, run_facts(Path(name)))
    Path("run.schedule").write_text(format_snapshot(outline(npulab.Run.load("run"))), encoding="utf-8")
    grid = {"batch": [1, 2], "precision": ["keep", "fp16"], "hbm_gb_s": [800]}
    sweep = npulab.sweep("towers.onnx", grid, streams="single", timing_only=True, workers=1, out="sweep")
    record("sweep", {"grid": grid, "rows": sweep.rows})
    for unread in (Path("graph.pb"), *Path().glob("*/timeline.*")):
        unread.unlink()


if __name__ == "__main__":
    main()
