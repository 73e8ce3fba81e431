"""Weights are read only when their bytes are needed."""

import weakref

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Graph, Weight
from npulab.compiler.graph.weights import Stored
from npulab.compiler.ops.arithmetic import add, mul
from npulab.compiler.ops.matmul import MatMul
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.ops.storage import Constant, Input
from npulab.compiler.ops.views import Shape
from npulab.simulator.program.tensors import TensorType
from tests.support.onnx_models import floats

LARGE = floats(64, 64)


def watched(array):
    """A constant, and a list that grows whenever it is read."""
    reads = []

    def read():
        reads.append(array.nbytes)
        return array

    return Constant(Weight(TensorType.of(array), Stored(read)))(), reads


def test_folding_compiling_and_timing_read_no_bytes():
    w, reads = watched(LARGE)
    x = Input(TensorType.of(LARGE))()
    model = npulab.compile(Graph((x,), {"y": MatMul()(x, Transpose()(add(w, w)))}))
    timed = npulab.run(model, timing_only=True)
    assert [task["op"] for task in timed.tasks.to_pylist() if task["kind"] == "kernel"] == ["MatMul"]
    assert reads == []

    run = npulab.run(model, {x.name: np.eye(64, dtype=np.float32)})
    np.testing.assert_array_equal(run.outputs["y"], 2 * LARGE.T)
    assert len(reads) == 1


def test_the_shape_of_a_weight_is_known_without_reading_it():
    w, reads = watched(LARGE)
    assert (Shape()(w).weight.load().tolist(), reads) == ([64, 64], [])


@pytest.mark.parametrize(("array", "times_read"), [(floats(4), 1), (LARGE, 2)], ids=["small", "large"])
def test_only_small_values_are_remembered(array, times_read):
    w, reads = watched(array)
    for _ in range(2):
        np.testing.assert_array_equal(mul(w, w).weight.load(), array * array)
    assert len(reads) == times_read


def test_a_shared_operand_is_evaluated_once():
    value, reads = watched(LARGE)
    for _ in range(50):  # 2 ** 50 paths lead back to the weight
        value = add(value, value)
    np.testing.assert_array_equal(value.weight.load(), LARGE * 2**50)
    assert len(reads) == 1


def test_an_operand_is_let_go_after_its_last_use():
    earlier, alive_at_the_end = [], []

    def read_first():
        earlier.append(weakref.ref(array := LARGE.copy()))
        return array

    def read_last():
        alive_at_the_end.append(earlier[0]() is not None)
        return LARGE

    first, last = (Constant(Weight(TensorType.of(LARGE), Stored(read)))() for read in (read_first, read_last))
    add(mul(first, first), last).weight.load()
    assert alive_at_the_end == [False]


def test_a_fill_takes_no_memory_however_large_it_is():
    terabyte = Weight.filled(TensorType(np.dtype(np.float32), (2**19, 2**19)), 1.5).load()
    assert (terabyte[-1, -1], terabyte.strides) == (1.5, (0, 0))


def test_a_weightless_model_can_be_timed_but_not_computed():
    graph = npulab.parse_graph("""
        x = Input(type=f32[2])
        w = Constant(weight=f32[2](...))
        n = Neg(w)
        y = Add(x, n)
        return y
    """)
    assert npulab.run(graph, timing_only=True).summary["step_ns"][0] > 0
    with pytest.raises(npulab.InputError, match="timing-only"):
        npulab.run(graph)
