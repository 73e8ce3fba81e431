"""What checking costs: beside compiling the same model, and as a model grows tenfold.

Usage: python -m benchmarks.checking
"""

import gc
import random
import time

import npulab
from npulab.profiling.checker import check_trace
from npulab.profiling.model_check import check_model
from tests.support.onnx_models import LIGHT_NETWORKS
from tests.support.recipes import Move, Recipe, work_out

REPEATS = 2
REACHES = {"chain": 0, "wide": 200}


def seconds(action):
    """The best of a few tries, and the result."""
    times = []
    for _ in range(REPEATS):
        gc.collect()
        started = time.process_time()
        result = action()
        times.append(time.process_time() - started)
    return min(times), result


def random_graph(moves, reach):
    rng, kinds = random.Random(0), ("scale", "add", "matmul", "transpose", "view")
    chosen = (Move(rng.choice(kinds), rng.randint(0, reach), rng.randint(0, reach), 1) for _ in range(moves))
    return work_out(Recipe(tuple(chosen)), steps=1).graph


def measure(name, source):
    """`npulab.compile` checks too, so that time is taken off."""
    whole, model = seconds(lambda: npulab.compile(source, disable_passes="all" if name in REACHES else ()))
    of_model, _ = seconds(lambda: check_model(model))
    trace = npulab.run(model, timing_only=True).trace
    of_run, _ = seconds(lambda: check_trace(trace))
    compiling = whole - of_model
    print(f"| {name} | {model.counts['tasks']:,} | {of_model / compiling:.2f} | {of_run / compiling:.2f} |")
    return model.counts["tasks"], of_model, of_run


def main():
    print("| model | tasks | model check / compile | run check / compile |\n|---|---|---|---|")
    for name in ("resnet50", "inception_v1", "densenet121"):
        measure(name, LIGHT_NETWORKS / f"light_{name}.onnx")
    growth = {}
    for name, reach in REACHES.items():
        small, large = (measure(name, random_graph(moves, reach)) for moves in (2000, 20_000))
        growth[name] = [after / before for before, after in zip(small, large, strict=True)]
    print("\n| graph | tasks | model check | run check |\n|---|---|---|---|")
    for name, factors in growth.items():
        print(f"| {name} |", *(f"{factor:.1f}× |" for factor in factors))


if __name__ == "__main__":
    main()
