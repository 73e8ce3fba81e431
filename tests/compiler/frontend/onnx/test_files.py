"""ONNX files, and the weights in and beside them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import npulab
from tests.support.onnx_models import onnx_model

WEIGHT = np.float32([[1, 0, 0], [0, 0, 6]])
ZEROS = {"x": np.zeros((2, 3), np.float32)}
SUM = "g(float[2,3] x) => (float[2,3] y) { y = Add(x, w) }"


def save_with_external_data(model, folder):
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return folder / "model.onnx"


def edit_reference(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return save_with_external_data(onnx_model(SUM, w=WEIGHT), tmp_path / "model")


def test_each_external_weight_is_read_from_its_own_offset(tmp_path):
    model = onnx_model("g(float[2,3] x) => (float[2,3] y) { s = Add(x, w)  y = Mul(s, k) }", k=np.float32(2), w=WEIGHT)
    outputs = npulab.run(save_with_external_data(model, tmp_path), ZEROS).outputs
    assert outputs["y"].tolist() == [[2, 0, 0], [0, 0, 12]]


def test_external_weights_of_four_bits_are_unpacked(tmp_path):
    model = onnx_model("g() => (float[3] y) { y = Cast<to=1>(w) }", w=np.array([1, -8, 7], ml_dtypes.int4))
    assert npulab.run(save_with_external_data(model, tmp_path)).outputs["y"].tolist() == [1, -8, 7]


def test_a_timing_only_run_reads_no_external_data(path, monkeypatch):
    monkeypatch.delattr(np, "memmap")
    assert npulab.run(path, timing_only=True).summary["memory"]["weights"] >= WEIGHT.nbytes


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.with_name("weights.bin").unlink(), "'weights.bin', which is missing"),
        (lambda path: path.with_name("weights.bin").write_bytes(b"short"), "too short"),
        (lambda path: edit_reference(path, length="8"), r"as 8 bytes, but a f32\[2,3\] takes 24"),
        (lambda path: edit_reference(path, offset="-4"), "damaged reference"),
        (lambda path: edit_reference(path, location="../weights.bin"), "outside the model's folder"),
    ],
)
def test_damaged_external_data_is_refused_before_the_run(path, damage, reason):
    damage(path)
    with pytest.raises(npulab.InputError, match=f"weight 'w' .*{reason}"):
        npulab.compile(path)


def test_a_model_loaded_without_its_external_data_asks_for_its_path(path):
    with pytest.raises(npulab.InputError, match="pass the model's path"):
        npulab.compile(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("indices", [[0, 5], [[0, 0], [1, 2]]], ids=["flat", "coordinates"])
def test_a_sparse_weight_is_filled_with_zeros(indices):
    model = onnx_model(SUM)
    values, where = numpy_helper.from_array(np.float32([1, 6]), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, where, [2, 3]))
    np.testing.assert_array_equal(npulab.run(model, ZEROS).outputs["y"], WEIGHT)


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], raw_data=b"1234"), r"does not hold the \[3\]"),
        (TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[-3]), "negative dimensions"),
    ],
    ids=["short", "negative"],
)
def test_an_unusable_weight_is_named(tensor, reason):
    model = onnx_model(SUM)
    model.graph.initializer.append(tensor)
    with pytest.raises(npulab.InputError, match=f"tensor 'w' .*{reason}"):
        npulab.run(model)


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        (b"", "not an ONNX model"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (onnx_model(SUM, w=WEIGHT).SerializeToString()[:60], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
    ids=["empty", "a web page", "cut short", "a pointer"],
)
def test_a_file_that_is_no_model_is_told_apart(tmp_path, contents, reason):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(npulab.InputError, match=reason):
        npulab.compile(tmp_path / "model.onnx")
