"""Inputs that are given, and inputs that are made up."""

import ml_dtypes
import numpy as np
import pytest

import npulab
from npulab.runtime.npz import read_inputs
from npulab.simulator.program.tensors import TensorType
from tests.support.onnx_models import onnx_model

EMBEDDING = onnx_model(
    """g (int64[n,50] ids, int64[n,50] attention_mask, int32[n,50] kinds, float[n,50] x, bool[n,50] flags)
       => (int64[n,50] ids, int64[n,50] attention_mask, int32[n,50] kinds, float[n,50] x, bool[n,50] flags,
           float[n,50] long, float[m] short, float[n,50] kind) {
        long = Gather(ten, ids)
        flat = Reshape(ids, any)
        narrow = Cast<to=6>(flat)
        short = Gather(seven, narrow)
        kind = Gather(one, kinds)
    }""",
    ten=np.zeros(10, np.float32),
    seven=np.zeros(7, np.float32),
    one=np.zeros(1, np.float32),
    any=[-1],
)


def echo(type, inputs):
    return npulab.run(npulab.parse_graph(f"x = Input(type={type})\nreturn x"), inputs).outputs["x"]


def made_up(seed):
    return npulab.run(EMBEDDING, input_shapes={"ids": (4, 50)}, seed=seed).outputs


@pytest.mark.parametrize(
    ("type", "given", "dtype"),
    [
        ("f32[2]", [0.5, -2.0], np.float32),
        ("f32[2]", np.float16([0.1, 3]), np.float32),
        ("f32[2]", np.array([0.1, 3], ">f4"), np.float32),
        ("f16[3]", [np.nan, np.inf, 1.0], np.float16),
        ("bf16[2]", np.float32([1.5, -256]), ml_dtypes.bfloat16),
        ("i64[2]", np.int32([1, -7]), np.int64),
        ("u8[2]", [0, 255], np.uint8),
        ("i64[2]", [True, False], np.int64),
        ("bool[2]", [1, 0], np.bool_),
        ("i32[()]", 7, np.int32),
        ("f32[2,3]", np.arange(6, dtype=np.float32).reshape(3, 2).T, np.float32),
        ("f32[0,3]", np.zeros((0, 3)), np.float32),
    ],
)
def test_an_input_is_converted_if_no_value_changes(type, given, dtype):
    result = echo(type, {"x": given})
    assert (result.dtype, result.shape) == (dtype, np.shape(given))
    np.testing.assert_array_equal(result.astype(np.float64), np.asarray(given, np.float64))


@pytest.mark.parametrize(
    ("type", "given", "message"),
    [
        ("f32[1]", [0.1], r"has dtype float64, but the model takes float32; convert it with .astype\('float32'\)"),
        ("f16[1]", np.float32([1e6]), "has dtype float32"),
        ("f32[1]", [1], "has dtype int64"),
        ("i64[1]", [1.0], "has dtype float64"),
        ("i32[1]", [2**31], "has dtype int64"),
        ("u64[1]", [-1], "has dtype int64"),
        ("bool[1]", [2], "has dtype int64"),
        ("i32[1]", [1 + 0j], "has dtype complex128"),
        ("f32[1]", ["1"], "not numbers"),
        ("f32[1]", [None], "not numbers"),
        ("f32[2,2]", [[1.0, 2.0], [3.0]], "is not an array"),
        ("f32[2]", [[1.0, 2.0]], r"f32\[2\], which the shape \[1, 2\] does not fit"),
    ],
)
def test_any_other_input_is_refused_by_name(type, given, message):
    with pytest.raises(npulab.InputError, match=f"input 'x' .*{message}"):
        echo(type, {"x": given})


@pytest.mark.parametrize("timing_only", [False, True])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": [1, 2]}, r"no values were given for 'b' \(i64\[2\]\)"),
        ({}, "no values were given for 'a'"),
        ({"a": [1, 2], "b": [1, 2], "c": [1]}, "no input 'c'; its inputs are 'a', 'b'"),
        ({"a": [1, 2], "b": [1]}, r"'b' has shape \[1\], but the model was compiled for i64\[2\]"),
        (np.zeros(2), "must map each input's name to an array"),
    ],
)
def test_a_compiled_model_takes_exactly_its_inputs(inputs, message, timing_only):
    model = npulab.compile(onnx_model("g (int64[2] a, int64[2] b) => (int64[2] y) { y = Add(a, b) }"))
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(model, inputs, timing_only=timing_only)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_file_of_inputs_also_fixes_open_dimensions(tmp_path, save):
    save(tmp_path / "in.npz", **{"scope/x:0": np.float32([1, -2, 3])})
    source = onnx_model('g (float[n] "scope/x:0") => (float[n] y) { y = Neg("scope/x:0") }')
    assert npulab.run(source, tmp_path / "in.npz").outputs["y"].tolist() == [-1, 2, -3]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_of_inputs_is_refused_or_read_without_a_wrong_value(tmp_path, save):
    save(file := tmp_path / "in.npz", x=[1, 2, 3])
    whole, outcomes = file.read_bytes(), set()
    for position, byte in enumerate(whole):
        file.write_bytes(whole[:position] + bytes([byte ^ 0x81]) + whole[position + 1 :])
        try:
            outcomes.update(str(array) for array in read_inputs(file).values())
        except npulab.InputError:
            outcomes.add("refused")
    assert outcomes == {"[1 2 3]", "refused"}


def test_made_up_inputs_are_valid_and_varied():
    inputs = made_up(seed=0)
    assert set(inputs["ids"].flat) == set(range(7))
    assert set(inputs["kinds"].flat) == {0}
    assert set(inputs["attention_mask"].flat) == {1}
    assert set(inputs["flags"].flat) == {False, True}
    assert 0 <= inputs["x"].min() < 0.1 < 0.9 < inputs["x"].max() < 1


def test_made_up_inputs_follow_the_seed():
    first, again, other = map(made_up, (3, 3, 4))
    for name in ("ids", "x", "flags"):
        assert first[name].tolist() == again[name].tolist() != other[name].tolist()


@pytest.mark.parametrize("type", ["f32[()]", "i64[()]", "bool[()]", "f64[2]", "u8[2]", "f16[0,2]"])
def test_an_input_of_any_type_can_be_made_up(type):
    assert str(TensorType.of(echo(type, None))) == type.replace("()", "")


def test_two_made_up_inputs_of_one_type_differ():
    source = onnx_model("g (float[8] a, float[8] b) => (float[8] y) { y = Sub(a, b) }")
    assert npulab.run(source).outputs["y"].all()


@pytest.mark.parametrize("type", ["f16[20000]", "bf16[20000]"])
def test_made_up_floats_stay_below_one_when_they_are_rounded(type):
    assert 0.9 < echo(type, None).astype(np.float32).max() < 1
