"""A run folder gives back every rank's outputs and weights, under any names."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.profiling.run import rank_arrays
from npulab.runtime.npz import read_inputs, write_arrays
from npulab.runtime.outputs import flattened

pytestmark = pytest.mark.usefixtures("blank_timelines")

NEGATE = npulab.parse_graph("x = Input(type=f32[2])\ny = Neg(x)\nreturn y")
STAGES = (
    "x = Input(type=f32[1,1])\nup = Constant(weight=f32[1,1]([[2]]), name='up')\n"
    "h = MatMul(x, up)\nSend(h, source=0, target=1)",
    "h = Recv(source=0, target=1, shape=(1, 1))\ndown = Constant(weight=f32[1,1]([[3]]), name='down')\n"
    "y = MatMul(h, down)\nreturn y",
)


def listed(ranks):
    return [{name: array.tolist() for name, array in arrays.items()} for arrays in ranks]


def negated(*rows):
    return npulab.run([NEGATE] * len(rows), [{"x": np.float32(row)} for row in rows])


def test_each_ranks_outputs_come_back_and_equal_ones_are_stored_once(tmp_path):
    negated([1, 2], [3, 4], [1, 2], [3, 4]).save(tmp_path)
    assert listed(npulab.Run.load(tmp_path).rank_outputs) == [{"y": [-1, -2]}, {"y": [-3, -4]}] * 2
    assert listed([read_inputs(tmp_path / "outputs.npz")]) == [{"y": [-1, -2]}]
    assert list(read_inputs(tmp_path / "rank_outputs.npz")) == ["index", "1/y"]


def test_the_weights_of_every_pipeline_stage_are_kept(tmp_path):
    """y = 1 * 2 * 3 against 5, so the loss has the slope 2 in y, 6 in `up` and 4 in `down`."""
    batch = {"x": np.float32([[1]]), "target": np.float32([[5]])}
    run = npulab.train(list(map(npulab.parse_graph, STAGES)), batch, lr=0.25)
    run.save(tmp_path)
    for each in (run, npulab.Run.load(tmp_path)):
        assert listed(each.rank_weights) == [{"up": [[0.5]]}, {"down": [[2]]}]
        assert listed([each.weights, read_inputs(tmp_path / "weights.npz")]) == [{"up": [[0.5]], "down": [[2]]}] * 2


def test_shards_under_one_name_stay_apart(tmp_path):
    shards = [{"w": np.float32([1]), "b": np.float32(7)}, {"w": np.float32([2]), "b": np.float32(7)}]
    run = negated([1, 2], [1, 2])
    replace(run, summary=run.summary | {"loss": []}, rank_weights=shards).save(tmp_path)
    loaded = npulab.Run.load(tmp_path)
    assert listed([loaded.weights, *loaded.rank_weights]) == listed([shards[0], *shards])


def test_a_loaded_run_keeps_its_own_outputs_when_its_folder_is_rewritten(tmp_path):
    negated([1, 2]).save(tmp_path)
    loaded = npulab.Run.load(tmp_path)
    negated([3, 4]).save(tmp_path)
    assert loaded.outputs["y"].tolist() == [-1, -2]


def test_large_outputs_are_read_late_and_only_if_they_are_still_the_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_arrays, "_READ_AT_ONCE", 100)
    negated([1, 2]).save(tmp_path)
    early, late = npulab.Run.load(tmp_path), npulab.Run.load(tmp_path)
    npulab.Run.load(tmp_path).save(tmp_path)
    assert early.outputs["y"].tolist() == [-1, -2]
    negated([3, 4]).save(tmp_path)
    with pytest.raises(npulab.InputError, match="replaced or removed after this run was loaded"):
        assert not late.outputs


ORDINARY = [
    "y",
    "Y",
    "y.npy",
    "",
    "/",
    "a/b/",
    "../up",
    "a\\b",
    "file",
    "allow_pickle",
    "names.json",
    "注意",
    "array 0",
]
UNZIPPABLE = ["a\0b", "a\0c", "a", "n" * 70_000, "caf\udce9", "z", "z.npy", "z.npy.npy", ".npy", "names.json.npy"]


def test_any_tensor_name_is_read_back_as_itself(tmp_path):
    arrays = {name: np.int32(number) for number, name in enumerate(UNZIPPABLE + ORDINARY)}
    write_arrays(tmp_path / "arrays.npz", arrays)
    assert list(read_inputs(tmp_path / "arrays.npz").items()) == list(arrays.items())


def test_numpy_alone_finds_each_array_that_a_zip_file_can_name(tmp_path):
    arrays = {name: np.int32(number) for number, name in enumerate(ORDINARY)}
    write_arrays(tmp_path / "arrays.npz", arrays)
    with np.load(tmp_path / "arrays.npz") as found:
        assert dict(found) == arrays


def test_an_item_of_a_sequence_does_not_take_the_place_of_another_output():
    assert listed([flattened({"s": [np.int8(1)], "s/0": np.int8(2)})]) == [{"s/0'": 1, "s/0": 2}]
