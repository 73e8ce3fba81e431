"""Speed and memory, each beside a peer that runs in the same process, on one thread.

Usage: python -m benchmarks.performance [values] [timing] [compile] [growth] [memory] [help] [ranks]
"""

import gc
import inspect
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import simpy
from onnx import TensorProto, helper

import npulab
from npulab.compiler.frontend.locate import locate
from npulab.simulator.hardware.cost.products import product_of
from npulab.simulator.program.tasks import Kernel
from npulab.simulator.program.work import CUBE_CLASSES
from tests.support.onnx_models import IR_VERSION, LIGHT_NETWORKS

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
UNARY = ("Tanh", "Softmax", "Transpose")
MB = 1e6


def seconds(action, repeats=3):
    """The least processor time of a few tries, and the last result."""
    times = []
    for _ in range(repeats):
        result = None
        gc.collect()
        started = time.process_time()
        result = action()
        times.append(time.process_time() - started)
    return min(times), result


def apart(function, *arguments):
    """Its result, from a process of its own, so that peak memory is its own too."""
    module = Path(inspect.getfile(function)).stem
    code = f"import json, benchmarks.{module} as p; print(json.dumps(p.{function.__name__}(*{arguments!r})))"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | ONE_THREAD, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def session(model, level="ORT_ENABLE_ALL"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options)


def real_model(name):
    """Its file, and inputs."""
    if name == "MiniLM":
        ids = np.random.default_rng(0).integers(30_000, size=(1, 128))
        return str(locate(MINILM)), {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    if not (path := Path(tempfile.gettempdir()) / "npulab-resnet50.onnx").exists():
        onnx.save(with_random_weights(onnx.load(LIGHT_NETWORKS / "light_resnet50.onnx")), path)
    return str(path), {"gpu_0/data_0": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}


def with_random_weights(light):
    """ONNX's test networks hold fills in place of weights."""
    graph, rng = light.graph, np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    for fill in fills:
        shape = shapes[fill.input[0]]
        values = rng.uniform(0.5, 1, shape) if len(shape) == 1 else rng.normal(0, shape[1:].prod() ** -0.5, shape)
        graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), fill.output[0]))
        graph.node.remove(fill)
    inputs = [each for each in graph.input if each.name not in shapes]
    del graph.input[:]
    graph.input.extend(inputs)
    light.ir_version = IR_VERSION
    return light


def unpadded(types):
    return tuple(type.plain for type in types)


def bare_products(model):
    """The step's matrix products alone, on operands that lie ready."""
    works = (task.work for task in model.tasks() if isinstance(task, Kernel))
    plain = (replace(work, inputs=unpadded(work.inputs), outputs=unpadded(work.outputs)) for work in works)
    sizes = [product_of(work)[:4] for work in plain if work.op_class in CUBE_CLASSES]
    pairs = [(np.ones((batch, m, k), np.float32), np.ones((batch, k, n), np.float32)) for batch, m, n, k in sizes]
    return lambda: [np.matmul(a, b) is None for a, b in pairs]


def one_step(name):
    path, inputs = real_model(name)
    model, peer = npulab.compile(path, input_shapes={key: each.shape for key, each in inputs.items()}), session(path)
    with npulab.Runtime().load(model) as loaded:
        npulab.run(loaded, inputs)
        ours, _ = seconds(lambda: npulab.run(loaded, inputs), 7)
    return ours, seconds(lambda: peer.run(None, inputs), 7)[0], seconds(bare_products(model), 7)[0]


def values():
    for name in ("MiniLM", "ResNet-50"):
        ours, peer, floor = apart(one_step, name)
        figure = f"{ours / peer:.1f}× ONNX Runtime; the bare products take {floor / peer:.1f}×"
        yield f"One full-value step of {name}", "4×", figure


def random_graph(nodes, shape):
    """Of small tensors. Each node reads the last one, or any of the last 50, or any of the layer before of ten."""
    rng, width = random.Random(0), max(nodes // 10, 1)
    names, made, unread, weights = ["x"], [], {}, []
    for number in range(nodes):
        op = rng.choice(["Add", "Mul", "Sub", "Tanh", "Softmax", "MatMul", "MatMul", "Transpose"])
        layer = 1 + number - number % width
        first, end = {"chain": (number, number + 1), "random": (number - 50, number + 1)}.get(
            shape, (layer - width, layer)
        )
        reads = [names[rng.randrange(max(first, 0), end)] for _ in range(1 if op in UNARY else 2)]
        if end == 1:  # or the first layer would be a few common subexpressions
            weights.append(onnx.numpy_helper.from_array(np.float32(number + 2), f"w{number}"))
            op, reads = "Mul", ["x", weights[-1].name]
        names.append(f"v{number}")
        made.append(helper.make_node(op, reads, names[-1:]))
        for name in reads:
            unread.pop(name, None)
        unread[names[-1]] = None
    made.append(helper.make_node("Sum", list(unread), ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [16, 16]) for name in "xy")
    graph = helper.make_graph(made, shape, [x], [y], weights)
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", 21)])


def bare_simpy(tasks, streams=8):
    env = simpy.Environment()
    cores = simpy.Resource(env, streams // 2)

    def stream():
        for number in range(tasks // streams):
            request = cores.request()
            yield request
            yield env.timeout(1 + number % 7)
            cores.release(request)

    for _ in range(streams):
        env.process(stream())
    env.run()


def simulation_rates():
    model = npulab.compile(random_graph(2000, "random"))
    runs = [npulab.run(model, steps=50, timing_only=True) for _ in range(3)]
    tasks, ours = runs[0].tasks.num_rows, min(run.summary["wall_s"]["simulate"] for run in runs)
    return tasks / ours, tasks / seconds(lambda: bare_simpy(tasks))[0], model.counts["streams"]


def timing():
    ours, peer, streams = apart(simulation_rates)
    figure = f"{ours / peer:.2f}× its tasks a second ({ours:,.0f}, on {streams} streams)"
    yield "Timing-only simulation, trace included, beside a bare SimPy loop", "0.5×", figure


def compile_times():
    source = random_graph(20_000, "random")
    data = source.SerializeToString()
    loads = (seconds(partial(session, data, level), 2)[0] for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"))
    return seconds(lambda: npulab.compile(source), 2)[0], *loads


def compile():
    ours, peer, plain = apart(compile_times)
    yield (
        "Compiling and checking 20,000 nodes",
        "8×",
        f"{ours / peer:.1f}× ONNX Runtime's load, {ours / plain:.0f}× with its rewrites off ({ours:.0f} s)",
    )


def cost(nodes, shape, steps):
    """The time and the memory that compiling, simulating and checking add to the process."""
    source = random_graph(nodes, shape)
    npulab.run(random_graph(10, shape), timing_only=True)
    before = peak_bytes()
    return seconds(lambda: npulab.run(source, steps=steps, timing_only=True), 1)[0], peak_bytes() - before


def growth():
    cases = {
        **{
            f"10,000 to 100,000 nodes, {shape}": [(n, shape, 1) for n in (10_000, 100_000)]
            for shape in ("chain", "wide")
        },
        "100 to 1,000 steps": [(500, "random", steps) for steps in (100, 1000)],
    }
    for name, sizes in cases.items():
        (short, small), (long, large) = (apart(cost, *size) for size in sizes)
        yield name, "15× time, 11× memory", f"{long / short:.1f}× time ({long:.0f} s), {large / small:.1f}× memory"


def peak_of_a_run(name):
    path, inputs = real_model(name)
    memory = npulab.run(path, inputs).summary["memory"]
    pools = sum(memory[key] for key in ("activations", "io", "p2p", "host"))
    return peak_bytes(), 2 * memory["weights"] + pools + 300 * MB


def memory():
    for name in ("MiniLM", "ResNet-50"):
        apart(prepare, name)
        peak, allowed = apart(peak_of_a_run, name)
        yield f"Peak memory of a full-value run of {name}", f"{allowed / MB:.0f} MB", f"{peak / MB:.0f} MB"


def prepare(name):
    real_model(name)


def help():
    def wall(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, env=os.environ | ONE_THREAD, check=True)
        return time.perf_counter() - started

    tries = [(wall("-m", "npulab", "--help"), wall("-c", "import numpy")) for _ in range(15)]
    ours, peer = map(min, zip(*tries, strict=True))
    yield "`npulab --help`", "2×", f"{ours / peer:.1f}× importing NumPy"


def large_step(ranks):
    from examples.large_model import train

    return seconds(lambda: train(ranks), 1)[0], peak_bytes()


def ranks():
    (few, _), (many, peak) = (apart(large_step, count) for count in (16, 1024))
    figure = f"{many / few:.2f}× the time on 16 ranks ({many:.1f} s), {peak / MB:.0f} MB"
    yield "A timing-only training step of 7B parameters on 1,024 ranks", "3×, 2 GB", figure


def main(*chosen):
    print("| work | target | measured |\n|---|---|---|")
    for part in (values, timing, compile, growth, memory, help, ranks):
        for row in part() if part.__name__ in chosen or not chosen else ():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
