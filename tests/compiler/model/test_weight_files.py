"""Equal weights are stored once, on the device and in the files beside a compiled model."""

import hashlib

import pytest

import npulab
from npulab.compiler.graph.weights import Weight
from npulab.simulator.trace import SCHEMAS
from tests.support.builds import unoptimised
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs
from tests.support.placing import built

U, V = floats(40, 40), floats(40, 40, seed=1)
STORED = 6656
"""6,400 bytes, rounded up to 512."""
SOURCE = onnx_model(
    "g (float[2,40] x) => (float[2,40] y) { a = MatMul(x, u)\n b = MatMul(a, v)\n y = MatMul(b, twin) }",
    u=U,
    v=V,
    twin=U.copy(),
)
INPUTS = {"x": floats(2, 40)}


def compiled(**memory):
    return unoptimised(SOURCE, directives={"memory": memory})


@pytest.mark.parametrize(("compare", "stored"), [(False, 3), (True, 2)])
def test_large_weights_are_compared_only_on_request(compare, stored):
    model = compiled(compare_weights=compare)
    full, timed = (npulab.run(model, INPUTS, timing_only=only) for only in (False, True))
    assert model.memory["weights"] == 512 + stored * STORED + 512
    assert [table for table in SCHEMAS if getattr(full.trace, table) != getattr(timed.trace, table)] == []
    assert_close(full.outputs, runtime_outputs(SOURCE, INPUTS), tolerance=1e-4)


@pytest.mark.parametrize(("first", "second", "stored"), [(1, 1, 1), (1, 2, 2), ("...", "...", 2)])
def test_equal_fills_are_stored_once_without_being_read(first, second, stored, monkeypatch):
    monkeypatch.setattr(Weight, "load", lambda weight: pytest.fail(f"{weight} was read"))
    model = built(f"""
        x = Input(type=f32[1600])
        u = Constant(weight=f32[1600]({first}))
        v = Constant(weight=f32[1600]({second}))
        y = Sum(x, u, v)
        return y
    """)
    assert model.memory["weights"] == 512 + stored * STORED + 512


def test_separate_files_are_named_by_their_contents(tmp_path):
    compiled(weight_files="separate").save(tmp_path / "m.npum")
    expected = {f"weight_{hashlib.sha256(each.tobytes()).hexdigest()}": each.tobytes() for each in (U, V)}
    assert {file.name: file.read_bytes() for file in (tmp_path / "weight").iterdir()} == expected


def test_a_combined_file_aligns_its_entries(tmp_path):
    compiled(weight_files="combined").save(tmp_path / "m.npum")
    assert (tmp_path / "m_weight_combined").read_bytes() == U.tobytes().ljust(STORED, b"\0") + V.tobytes()


@pytest.fixture(params=["separate", "combined"])
def saved(request, tmp_path):
    """The model's file, and one of its weights' files."""
    compiled(weight_files=request.param).save(tmp_path / "first" / "m.npum")
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    return folder / "m.npum", min(file for file in folder.rglob("*weight_*"))


def test_a_model_finds_its_weights_beside_it(saved):
    path, _ = saved
    assert path.stat().st_size < U.nbytes
    assert_close(npulab.run(path, INPUTS).outputs, runtime_outputs(SOURCE, INPUTS), tolerance=1e-4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.unlink(), "which is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "which is too short"),
        (lambda file: file.write_bytes(file.read_bytes()[::-1]), "which holds other values"),
    ],
)
def test_a_spoiled_file_fails_the_load(saved, spoil, message):
    path, weights = saved
    spoil(weights)
    with pytest.raises(npulab.InputError, match=rf"m\.npum keeps weight '\w+' in \S*{weights.name}, {message}"):
        npulab.run(path, INPUTS)


def test_a_timing_only_run_reads_no_weight_file(saved, monkeypatch):
    monkeypatch.setattr(Weight, "load", lambda weight: pytest.fail(f"{weight} was read"))
    assert npulab.run(saved[0], timing_only=True).summary["violations"] == []
