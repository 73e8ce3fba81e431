"""Products in a dtype that a chip's cube lacks, and the other facts of CANN's platform files."""

import json

import numpy as np
import pytest

import npulab
from npulab.simulator.hardware.cost import kernel_demand
from npulab.simulator.hardware.device import Device, load_device
from npulab.simulator.program.tensors import TensorType, dtype_named
from npulab.simulator.program.work import Engine, OpClass, Work
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

OLDER, NEWER = ("310", "310P3", "910A", "910B_gen1"), ("310B1", "910B1", "910B2", "910B3", "910B4", "910_93")
LAYERS = onnx_model(
    "g (float[1,8,8,8] x) => (float[1,8,8,4] y) { c = Conv<pads=[1,1,1,1]>(x, k) r = Relu(c) y = MatMul(r, w) }",
    k=floats(8, 8, 3, 3),
    w=floats(8, 4),
)


def product(dtype, side=1024, engine=Engine.CUBE):
    square = TensorType(dtype_named(dtype), (side, side))
    return Work("MatMul", OpClass.MATMUL, engine, (square, square), (square,))


def float32_lanes_per_ns(device):
    return device.cores.vector * 64 * device.cores.clock_mhz / 1000


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", OLDER)
def test_an_older_chip_multiplies_wide_floats_no_faster_than_its_vector_unit(name, dtype):
    demand = kernel_demand(product(dtype), device := load_device(name))
    assert demand.engine is Engine.VECTOR
    assert demand.duration >= 1024**3 / float32_lanes_per_ns(device)


@pytest.mark.parametrize("name", OLDER + NEWER)
def test_a_cube_takes_the_dtypes_of_its_platform_file(name):
    dtypes = ["f16", "i8", "u8", "bf16", "f32", "float8_e5m2", "i32"]
    taken = [each for each in dtypes if kernel_demand(product(each), load_device(name)).engine is Engine.CUBE]
    assert taken == dtypes[: 3 if name in OLDER else 5]


@pytest.mark.parametrize("dtype", ["f64", "i32"])
def test_a_product_on_the_cpu_pays_for_every_multiply_add(dtype):
    device = load_device("910B2")
    assert kernel_demand(product(dtype, 256, Engine.CPU), device).duration >= 256**3 * device.costs.cpu_ns_per_element


def test_a_depthwise_convolution_off_the_cube_does_not_pay_for_the_cubes_blocks():
    model = onnx_model(
        "g (float[8,64,56,56] x) => (y) { y = Conv<group=64,pads=[2,2,2,2]>(x, k) }", k=floats(64, 1, 5, 5)
    )
    tasks = npulab.run(model, device="310P3", timing_only=True).tasks.to_pylist()
    (ns,) = (task["solo_ns"] for task in tasks if task["op_class"] == "conv")
    assert 1 <= ns / (8 * 64 * 56 * 56 * 25 / float32_lanes_per_ns(load_device("310P3"))) < 8


@pytest.mark.parametrize(("precision", "engine"), [("keep", "vector"), ("fp16", "cube")])
def test_a_float32_model_runs_on_the_310p3_and_says_what_its_time_rests_on(precision, engine):
    inputs = {"x": floats(1, 8, 8, 8)}
    run = npulab.run(LAYERS, inputs, device="310P3", precision=precision)
    assert_close(run.outputs, runtime_outputs(LAYERS, inputs), 1e-5 if precision == "keep" else 1e-2)
    assert {task["engine"] for task in run.tasks.to_pylist() if task["op_class"] in ("conv", "matmul")} == {engine}
    assert ("conv in a dtype that the cube lacks" in run.summary["timing"]["uncalibrated"]) == (precision == "keep")
    assert run.summary["violations"] == []


def test_a_model_between_24_gb_and_24_gib_does_not_fit_the_310p3():
    text = "g (float[1,65536] x) => (y) { w = ConstantOfShape(shape) y = MatMul(x, w) }"
    npulab.compile(onnx_model(text, shape=np.int64([65536, 91_000])), device="310P3")
    with pytest.raises(npulab.InputError, match=r"310P3 has 22\.35 GiB"):
        npulab.compile(onnx_model(text, shape=np.int64([65536, 92_000])), device="310P3")


def test_a_310p3_that_was_stored_without_its_dtypes_has_them_and_still_takes_its_models(tmp_path):
    stored = load_device("310P3").model_dump(mode="json")
    del stored["cores"]["cube_dtypes"], stored["accuracy"]["checksums"]
    stored["memory"] |= {"hbm_bytes": 24 << 30, "p2p_bytes": 12 << 30}
    older = Device.model_validate_json(json.dumps(stored))
    assert (older.cores.cube_dtypes, older.memory.hbm_bytes) == (("f16", "i8"), 24 << 30)
    npulab.compile(LAYERS, device=older, precision="fp16").save(tmp_path / "m.npum")
    assert npulab.run(tmp_path / "m.npum", device="310P3").summary["timing"]["measured_on"] == "310P3 (whole models)"
    assert npulab.Runtime("310P3").load(npulab.compile(tmp_path / "m.npum")).programs
