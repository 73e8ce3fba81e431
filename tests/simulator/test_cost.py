"""What must hold of the cost model however it is calibrated."""

import numpy as np
import pytest

from npulab.simulator.cost import copy_demand, host_copy_demand, kernel_demand
from npulab.simulator.tensors import TensorType
from npulab.simulator.work import Engine, OpClass, Work
from tests.support.devices import device_with

DEVICE = device_with()
SIDES = [1, 16, 64, 256, 1024, 4096, 16384]


def tensor(*shape, dtype="float16"):
    return TensorType(np.dtype(dtype), shape)


def matmul(side, dtype="float16"):
    square = tensor(side, side, dtype=dtype)
    return Work("MatMul", OpClass.MATMUL, Engine.CUBE, (square, square), (square,))


def conv(side):
    image = tensor(1, 64, side, side)
    return Work("Conv", OpClass.CONV, Engine.CUBE, (image, tensor(64, 64, 3, 3)), (image,))


def unary(op, op_class, engine=Engine.VECTOR):
    return lambda side: Work(op, op_class, engine, (tensor(side, side),), (tensor(side, side),))


KERNELS = {
    "matmul": matmul,
    "conv": conv,
    "relu": unary("Relu", OpClass.ELEMENTWISE),
    "softmax": unary("Softmax", OpClass.SOFTMAX),
    "transpose": unary("Transpose", OpClass.TRANSPOSE),
    "cpu": unary("Det", OpClass.OTHER, Engine.CPU),
}
each_kernel = pytest.mark.parametrize("work_of", KERNELS.values(), ids=KERNELS)


def duration(work, **figures):
    return kernel_demand(work, device_with(**figures)).duration


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(("work_of", "macs"), [(matmul, lambda n: n**3), (conv, lambda n: n * n * 64 * 64 * 9)])
def test_the_cube_never_beats_the_peak_of_the_cores_that_it_holds(work_of, macs, side):
    demand = kernel_demand(work_of(side), DEVICE)
    macs_per_ns = demand.cores * DEVICE.cores.cube_macs_per_cycle * DEVICE.cores.clock_mhz / 1000
    assert demand.duration >= macs(side) / macs_per_ns


@pytest.mark.parametrize("side", SIDES)
def test_the_vector_unit_never_beats_the_peak_of_the_cores_that_it_holds(side):
    work = KERNELS["relu"](side)
    demand = kernel_demand(work, device_with(hbm_gb_s=1e9, l2_gb_s=1e9))
    bytes_per_ns = demand.cores * DEVICE.cores.vector_bytes_per_cycle * DEVICE.cores.clock_mhz / 1000
    assert demand.duration >= work.outputs[0].nbytes / bytes_per_ns


@each_kernel
def test_no_kernel_moves_bytes_faster_than_the_memory_that_holds_them(work_of):
    memory = DEVICE.memory
    for work in map(work_of, SIDES):
        traffic = sum(each.nbytes for each in (*work.inputs, *work.outputs))
        assert duration(work) >= max(traffic / memory.l2_gb_s, (traffic - memory.l2_bytes) / memory.hbm_gb_s)


@each_kernel
def test_a_kernel_asks_for_no_more_than_the_chip_has(work_of):
    for work in map(work_of, SIDES):
        demand = kernel_demand(work, DEVICE)
        assert 1 <= demand.cores <= DEVICE.cores.count(work.engine)
        assert all(0 <= busy <= demand.duration for _, busy in demand.loads)


@each_kernel
def test_a_larger_kernel_is_never_quicker(work_of):
    durations = [duration(work_of(side)) for side in SIDES]
    assert durations == sorted(durations)
    assert durations[-1] > 10 * durations[0]


@pytest.mark.parametrize(
    ("work", "figure", "value"),
    [
        (matmul(4096), "cube", DEVICE.cores.cube // 2),
        (matmul(4096), "clock_mhz", DEVICE.cores.clock_mhz / 2),
        (KERNELS["softmax"](4096), "vector", DEVICE.cores.vector // 8),
        (KERNELS["relu"](16384), "hbm_gb_s", DEVICE.memory.hbm_gb_s / 2),
        (KERNELS["relu"](4096), "l2_gb_s", DEVICE.memory.l2_gb_s / 4),
    ],
)
def test_a_kernel_slows_down_when_what_binds_it_is_cut(work, figure, value):
    assert duration(work, **{figure: value}) > 1.5 * duration(work)


@pytest.mark.parametrize(("work", "figure"), [(matmul(4096), "vector"), (KERNELS["relu"](4096), "cube")])
def test_a_kernel_does_not_depend_on_the_other_engine(work, figure):
    assert duration(work, **{figure: 1}) == duration(work)


def test_the_cube_is_slower_in_float32():
    assert duration(matmul(4096, "float32")) > duration(matmul(4096))


def test_a_lookup_costs_what_it_yields_and_not_what_its_table_holds():
    def lookup(rows):
        return Work(
            "Gather", OpClass.INDEX, Engine.VECTOR, (tensor(rows, 64), tensor(8, dtype="int64")), (tensor(8, 64),)
        )

    assert duration(lookup(10**6)) == duration(lookup(10**3))


@pytest.mark.parametrize("nbytes", [0, 1, 1 << 20, 1 << 33])
def test_a_copy_takes_time_and_never_beats_its_channel(nbytes):
    assert copy_demand(nbytes, DEVICE).duration > nbytes / DEVICE.memory.l2_gb_s
    assert host_copy_demand(nbytes, DEVICE).duration > nbytes / DEVICE.links.host_gb_s
