"""The compiled model's file."""

import json
import os
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import npulab
from npulab.compiler.graph.weights import Weight
from npulab.simulator.program.tasks import Kernel
from tests.support.builds import branching_model
from tests.support.devices import device_with
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

PREFIX = struct.Struct("<8sIQQII")
"""Magic, format, where the description starts, the file's size, and the checksums of weights and description."""
SOURCE = branching_model()
X = {"x": floats(4, 64)}


@pytest.fixture(scope="module")
def model():
    return npulab.compile(SOURCE, device=device_with(cube=3), memory="blocks")


@pytest.fixture
def file(model, tmp_path):
    model.save(tmp_path / "model.npum")
    return tmp_path / "model.npum"


def reloaded(source, tmp_path, **options):
    npulab.compile(source, **options).save(tmp_path / "saved.npum")
    return npulab.compile(tmp_path / "saved.npum")


def test_it_runs_in_another_process_with_its_source_deleted(tmp_path):
    (folder := tmp_path / "source").mkdir()
    onnx.save(branching_model(), folder / "towers.onnx", save_as_external_data=True, location="towers.data")
    npulab.compile(folder / "towers.onnx").save(tmp_path / "model.npum")
    for name in ("towers.onnx", "towers.data"):
        (folder / name).unlink()
    np.savez(tmp_path / "in.npz", **X)
    command = [sys.executable, "-m", "npulab", "run", "model.npum", "--inputs", "in.npz", "--out", "run"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with np.load(tmp_path / "run" / "outputs.npz") as outputs:
        assert_close(dict(outputs), runtime_outputs(SOURCE, X))


def test_it_holds_the_whole_model_with_its_device_and_options(model, file):
    assert vars(npulab.compile(file)) | {"weights": ()} == vars(model) | {"weights": ()}


def test_saving_what_was_read_gives_the_same_bytes_even_over_the_mapped_file(file):
    before, opened = file.read_bytes(), npulab.compile(file)
    opened.save(file)
    assert file.read_bytes() == before
    assert_close(npulab.run(opened, X).outputs, runtime_outputs(SOURCE, X))


def test_weights_are_mapped_aligned_and_read_only(file):
    weight = npulab.compile(file).weights[0].load()
    offset = file.read_bytes().index(weight.tobytes())
    with file.open("r+b") as patched:
        patched.seek(offset)
        patched.write(np.float32(1234).tobytes())
    assert (weight.flat[0], weight.flags.writeable, offset % 512) == (1234, False, 0)


@pytest.mark.parametrize(
    "weight",
    [
        np.float16([[1, 2], [3, 4]]),
        np.array([1.5, -3], ml_dtypes.bfloat16),
        np.array([-8, 7], ml_dtypes.int4),
        np.array([True, False, True]),
        np.array(2**62 + 1),
        np.complex64([1 + 2j]),
        np.zeros((0, 3), np.float32),
        np.float32([np.nan, -0.0, np.inf]),
    ],
    ids=lambda weight: f"{weight.dtype}{list(weight.shape)}",
)
def test_a_weight_of_any_type_comes_back_bit_for_bit(weight, tmp_path):
    source = onnx_model("g () => (y) { y = Identity(w) }", w=weight)
    result = npulab.run(reloaded(source, tmp_path)).outputs["y"]
    assert (result.dtype, result.shape, result.tobytes()) == (weight.dtype, weight.shape, weight.tobytes())


def test_folded_weights_infinite_attributes_and_fallback_nodes_survive(tmp_path):
    source = onnx_model(
        """g (float[64,64] x) => (float[64,1,1] y) {
            t = Transpose(w)
            p = Add(x, t)
            c = Clip(p, low, high)
            r = Unsqueeze(c, middle)
            y = GlobalLpPool(r)
        }""",
        opset=21,
        w=floats(64, 64),
        low=np.float32(-np.inf),
        high=np.float32(1),
        middle=[1],
    )
    model, inputs = reloaded(source, tmp_path), {"x": floats(64, 64, seed=1)}
    assert model.fallback == {"GlobalLpPool": 1}
    assert_close(npulab.run(model, inputs).outputs, runtime_outputs(source, inputs))


@pytest.mark.parametrize(("contents", "has_values"), [("2", True), ("...", False)], ids=["filled", "weightless"])
def test_a_weight_with_nothing_to_store_takes_no_room(contents, has_values, tmp_path):
    graph = f"x = Input(type=f32[1,4096])\nw = Constant(weight=f32[4096,4096]({contents}))\ny = MatMul(x, w)\nreturn y"
    (weight,) = reloaded(npulab.parse_graph(graph), tmp_path).weights
    _, _, description_start, size, *_ = PREFIX.unpack_from((tmp_path / "saved.npum").read_bytes())
    assert description_start <= 512  # nothing lies between the prefix and the description
    assert size < weight.type.nbytes / 10_000
    assert weight.has_values == has_values


def test_it_holds_raw_weights_and_json_and_so_no_pickle_or_code(model, file):
    data = file.read_bytes()
    _, _, start, size, *_ = PREFIX.unpack_from(data)
    weights = data[PREFIX.size : start]
    for weight in model.weights:
        weights = weights.replace(weight.load().tobytes(), b"")
    streams = json.loads(zlib.decompress(data[start:size]))["model"]["program"]["streams"]
    routines = [task["routine"] for stream in streams for task in stream if task["kind"] == "kernel"]
    assert (set(weights), size) == ({0}, len(data))
    assert {"op": "Relu", "version": 1, "attributes": "{}", "absent": []} in routines


@pytest.mark.parametrize("kept", [0, 3, 8, PREFIX.size - 1, PREFIX.size, 5000, -1])
def test_a_truncated_file_is_refused(file, kept):
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(npulab.InputError, match=r"model\.npum is damaged: .*truncated"):
        npulab.compile(file)


def flip(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("position", "cause"),
    [(0, "not a compiled npulab model"), (5000, "weights fail their checksum"), (-20, "tasks fail their checksum")],
)
def test_a_flipped_bit_is_refused_with_the_part_that_it_hit(file, position, cause):
    flip(file, position)
    with pytest.raises(npulab.InputError, match=cause):
        npulab.run(file, X)


def test_no_bit_of_the_prefix_can_flip_unnoticed(file):
    for position, bit in np.ndindex(PREFIX.size, 8):
        flip(file, position, bit)
        with pytest.raises(npulab.InputError, match=r"model\.npum"):
            npulab.compile(file)
        flip(file, position, bit)


def test_a_timing_only_run_does_not_read_the_weights_even_to_verify_them(file):
    flip(file, 5000)
    assert npulab.run(file, timing_only=True).summary["violations"] == []


@pytest.mark.parametrize(("format", "remedy"), [(3, "upgrade npulab"), (0, "compile it again")])
def test_another_format_is_refused_with_its_remedy(file, format, remedy):
    data = file.read_bytes()
    file.write_bytes(data[:8] + struct.pack("<I", format) + data[12:])
    with pytest.raises(npulab.InputError, match=f"has format {format}, and this npulab reads format 2; {remedy}"):
        npulab.compile(file)


def test_a_kernel_of_another_version_can_be_timed_but_not_run(model, file):
    def newer(task):
        return replace(task, routine=replace(task.routine, version=99)) if isinstance(task, Kernel) else task

    streams = tuple(tuple(map(newer, stream)) for stream in model.program.streams)
    replace(model, program=replace(model.program, streams=streams)).save(file)
    assert npulab.run(file, timing_only=True).summary["violations"] == []
    with pytest.raises(npulab.InputError, match="version 99; compile the model again"):
        npulab.run(file)


@pytest.mark.parametrize("name", ["towers.onnx", "towers.data", "notes"])
def test_saving_never_overwrites_a_file_that_is_not_a_compiled_model(model, tmp_path, name):
    (target := tmp_path / name).write_bytes(SOURCE.SerializeToString())
    with pytest.raises(npulab.InputError, match="is not a compiled model that npulab wrote, so it is left alone"):
        model.save(target)
    assert target.read_bytes() == SOURCE.SerializeToString()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_saving_never_replaces_a_special_file(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(npulab.InputError, match="not a regular file"):
        model.save(pipe)
    assert pipe.is_fifo()


def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(model, file, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = file.read_bytes()
    monkeypatch.setattr(Weight, "load", interrupt)
    for target in (file, file.parent / "new" / "model.npum"):
        with pytest.raises(KeyboardInterrupt):
            model.save(target)
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], before)
