"""The analytic cost of kernels and copies: a roofline over tiles and cores. A rate in GB/s is bytes a nanosecond."""

import math
from itertools import product
from typing import NamedTuple

from npulab.simulator.device import Device
from npulab.simulator.tensors import TensorType
from npulab.simulator.units import ceil_div, round_up
from npulab.simulator.work import MEMORY, Demand, Engine, OpClass, Work

CUBE_BLOCK = 16
TILE_SIDES = (16, 32, 64, 128, 256)

# Vector instructions an element, from the usual way to compute each op. Op types are listed where they differ from
# their class.
CLASS_PASSES = {OpClass.SOFTMAX: 12, OpClass.NORM: 10, OpClass.OPTIMIZER: 8, OpClass.TRANSPOSE: 16, OpClass.INDEX: 8}
OP_PASSES = {"Div": 2, "Sqrt": 2, "Exp": 2, "Log": 2, "Sigmoid": 6, "Tanh": 10, "Erf": 12, "Gelu": 14, "Pow": 6}


class Product(NamedTuple):
    """`batch` matrix products of `[rows, depth]` by `[depth, columns]`."""

    batch: int
    rows: int
    columns: int
    depth: int


def kernel_demand(work: Work, device: Device) -> Demand:
    if work.engine is Engine.CPU:
        elements = max(tensor.size for tensor in (*work.inputs, *work.outputs))
        cores, compute, launch = 1, elements * device.costs.cpu_ns_per_element, device.costs.cpu_launch_ns
    else:
        cores, cycles = _cube_cycles(work, device) if work.engine is Engine.CUBE else _vector_cycles(work, device)
        compute = cycles * 1000 / device.cores.clock_mhz
        launch = device.costs.kernel_launch_ns + cores * device.costs.core_start_ns
    memory = memory_time(_traffic(work), device)
    return Demand(launch + math.ceil(max(compute, memory)), work.engine, cores, ((MEMORY, memory),))


def copy_demand(nbytes: int, device: Device) -> Demand:
    """A task of the copy engine that reads and writes `nbytes` in all."""
    memory = memory_time(nbytes, device)
    return Demand(device.costs.kernel_launch_ns + math.ceil(memory), Engine.COPY, loads=((MEMORY, memory),))


def host_copy_demand(nbytes: int, device: Device) -> Demand:
    link = nbytes / (device.links.host_gb_s * device.links.efficiency)
    memory = memory_time(nbytes, device)
    duration = device.costs.host_copy_ns + math.ceil(max(link, memory))
    return Demand(duration, Engine.COPY, loads=(("host link", link), (MEMORY, memory)))


def memory_time(nbytes: int, device: Device) -> float:
    """Traffic that fits in L2 moves at its rate, and the share of it that is served there falls as it outgrows L2."""
    memory = device.memory
    cached = min(1.0, memory.l2_bytes / 2 / max(nbytes, 1)) ** 2
    return nbytes * (cached / memory.l2_gb_s + (1 - cached) / memory.hbm_gb_s) / device.costs.memory_efficiency


def _touched(work: Work) -> tuple[TensorType, ...]:
    """A lookup or a slice touches only as much of its source as it yields."""
    if work.op_class in (OpClass.INDEX, OpClass.COPY):
        yielded = sum(tensor.size for tensor in work.outputs)
        return (*(tensor.with_shape([min(tensor.size, yielded)]) for tensor in work.inputs), *work.outputs)
    return (*work.inputs, *work.outputs)


def _traffic(work: Work) -> int:
    return sum(tensor.nbytes for tensor in _touched(work))


def _vector_cycles(work: Work, device: Device) -> tuple[int, float]:
    largest = max(tensor.nbytes for tensor in _touched(work))
    cores = min(device.cores.vector, max(1, ceil_div(largest, device.costs.vector_tile_bytes)))
    visited = max(largest, min(tensor.nbytes for tensor in _touched(work)) * work.window)
    passes = OP_PASSES.get(work.op_type) or CLASS_PASSES.get(work.op_class, 1)
    arithmetic = visited * passes / device.cores.vector_bytes_per_cycle
    return cores, max(arithmetic, _traffic(work) / device.cores.load_bytes_per_cycle) / cores


def _cube_cycles(work: Work, device: Device) -> tuple[int, float]:
    """Try each output tile that fits the accumulator: small tiles fill more cores, and large ones reload less."""
    batch, rows, columns, depth = _product(work)
    depth = round_up(depth, CUBE_BLOCK)
    itemsize = work.inputs[0].dtype.itemsize
    macs_per_cycle = device.cores.cube_macs_per_cycle * {1: 2, 2: 1}.get(itemsize, 0.25) * device.costs.cube_efficiency
    start_cycles = device.costs.core_start_ns * device.cores.clock_mhz / 1000

    def tiled(height: int, width: int) -> tuple[int, float]:
        tiles = max(1, batch * ceil_div(rows, height) * ceil_div(columns, width))
        arithmetic = height * width * depth / macs_per_cycle
        loading = ((height + width) * depth + height * width) * itemsize / device.cores.load_bytes_per_cycle
        cores = min(tiles, device.cores.cube)
        return cores, ceil_div(tiles, cores) * max(arithmetic, loading)

    tiles = [
        tile for tile in product(TILE_SIDES, repeat=2) if 4 * math.prod(tile) <= device.cores.cube_accumulator_bytes
    ]
    return min((tiled(*tile) for tile in tiles), key=lambda plan: plan[1] + plan[0] * start_cycles)


def _product(work: Work) -> Product:
    """The matrix products that a cube kernel amounts to. Convolutions are lowered as by im2col, group by group."""
    first, second, result = work.inputs[0], work.inputs[1], work.outputs[0]
    if work.op_class is OpClass.MATMUL:
        *batch, rows, columns = result.shape
        depth = math.prod(first.shape[-2:]) // max(rows, 1)
        if second.rank == 2:  # one shared right side: the batch is more rows
            return Product(1, math.prod(batch) * rows, columns, depth)
        return Product(math.prod(batch), rows, columns, depth)
    if work.op_class is OpClass.ATTENTION:
        *batch, queries, depth = first.shape
        return Product(2 * math.prod(batch), queries, second.shape[-2], depth)
    if work.op_class is OpClass.CONV:
        return _convolution(image=first, kernel=second, result=result)
    if "Filter" in work.op_type:
        groups, pixels, filters, patch = _convolution(image=first, kernel=result, result=second)
        return Product(groups, filters, patch, pixels)
    groups, pixels, filters, patch = _convolution(image=result, kernel=second, result=first)
    return Product(groups, pixels, patch, filters)


def _convolution(image: TensorType, kernel: TensorType, result: TensorType) -> Product:
    filters, channels = (max(size, 1) for size in kernel.shape[:2])
    groups = max(1, image.shape[1] // channels)
    # Narrow groups share a cube block, as a block-diagonal filter.
    merged = min(groups, max(1, CUBE_BLOCK // channels))
    patch = round_up(channels * merged, CUBE_BLOCK) * math.prod(kernel.shape[2:])
    return Product(ceil_div(groups, merged), result.size // filters, filters // groups * merged, patch)
