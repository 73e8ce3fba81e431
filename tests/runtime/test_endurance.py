"""Nothing leaks, threads keep apart, and arrays may lie in memory as they please."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npulab
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

SOURCE = onnx_model(
    "g (float[n,8] x) => (float[n,8] y) { a = MatMul(x, w)  b = Tanh(x)  y = Add(a, b) }", w=floats(8, 8)
)
X = floats(4, 8)
SHAPES = {
    "fixed": {"input_shapes": "x:4,8"},
    "gears": {"dynamic_batch_size": "2,4"},
    "dynamic": {"input_shapes": "x:-1,8"},
}


@pytest.mark.parametrize("options", SHAPES.values(), ids=SHAPES)
def test_loading_and_unloading_a_thousand_times_leaks_nothing(options):
    model, runtime = npulab.compile(SOURCE, **options), npulab.Runtime()

    def held_after(times):
        for time in range(times):
            with runtime.load(model) as loaded:
                if time % 100 == 0:
                    npulab.run(loaded, {"x": X})
        gc.collect()
        sys._clear_type_cache()  # the interpreter keeps the names of a few thousand attributes that were looked up
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(101) + held_after(1000) < 20_000
    finally:
        tracemalloc.stop()
    (chip,) = runtime.chips
    assert (sum(chip.pools.used.values()), chip.reserved.total()) == (0, 0)


def test_runtimes_in_several_threads_do_not_disturb_each_other():
    def trace(options):
        run = npulab.run(SOURCE, {"x": X}, steps=20, **options)
        return run.tasks, run.accesses, run.outputs["y"].tolist()

    jobs, collector = list(SHAPES.values()) * 3, (gc.isenabled(), gc.get_threshold())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(trace, jobs)) == list(map(trace, jobs))
    assert (gc.isenabled(), gc.get_threshold()) == collector


@pytest.mark.parametrize("options", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    "lie",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.astype(np.float64), lambda x: x[::-1].copy()[::-1]],
    ids=["fortran", "big-endian", "wider", "backwards"],
)
def test_an_input_gives_the_same_however_it_lies_in_memory(options, lie, tmp_path):
    np.savez(path := tmp_path / "входы 1.npz", x=lie(X))
    for inputs in (path, {"x": lie(X)}):
        assert_close(npulab.run(SOURCE, inputs, **options).outputs, runtime_outputs(SOURCE, {"x": X}))
