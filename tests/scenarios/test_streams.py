"""Several streams."""

import pytest

from tests.support.builds import data_tasks, events, lanes
from tests.support.onnx_models import floats, of_x_and_z, onnx_model, with_weight_files

several_streams = pytest.mark.parametrize("streams", ["auto", "engine"])


def on_the_side(*names):
    return {"streams": {"labels": dict.fromkeys(names, "side")}}


def test_a_result_that_is_read_on_two_streams_is_freed_only_after_both_readers(proven, streams):
    nodes = "a = Add(x, z) side = Relu(a) b = Softmax(a) c = Softmax(b) d = Softmax(c) y = Softmax(d)"
    directives = {} if streams == "single" else on_the_side("side")
    model = proven(of_x_and_z(nodes, "float[2,3] y, float[2,3] side"), directives=directives).model
    shared, *later = (data_tasks(model)[name].writes[0].offset for name in "abcd")
    assert ("a -> side" in events(model)) == (shared not in later) == (streams != "single")


@several_streams
def test_an_update_of_the_callers_buffer_is_ordered_against_readers_on_another_stream(proven):
    source = of_x_and_z("old = Neg(z) new = npulab.Assign(z, x) y = Abs(new)", "float[2,3] old, float[2,3] y")
    proof = proven(
        source,
        lambda x, z: {"old": -z, "y": abs(x)},
        inputs=[{"x": floats(2, 3, seed=seed)} for seed in (1, 2)],
        buffers={"z": floats(2, 3)},
        directives=on_the_side("new"),
    )
    assert {"old -> new", "new -> y"} <= set(events(proof.model))
    assert proof.buffers["z"].tolist() == floats(2, 3, seed=2).tolist()


@several_streams
def test_a_weight_from_a_file_is_stored_once_for_readers_on_two_streams(proven, tmp_path):
    source = onnx_model(
        "g (float[2048] x) => (float[2048] y) { a = Add(x, w) b = Mul(x, w) y = Sub(a, b) }", w=floats(2048)
    )
    model = proven(with_weight_files(source, tmp_path), directives=on_the_side("b")).model
    tasks = data_tasks(model)
    assert (len(model.weights), tasks["a"].reads[1]) == (1, tasks["b"].reads[1])
    assert "b -> y" in events(model)


@pytest.mark.parametrize("streams", ["auto"])
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("a = MatMul(x, w) b = MatMul(a, w) c = Tanh(z) d = Softmax(c)", [["a", "b"], ["c", "d"]]),
        ("a = MatMul(x, w) c = Tanh(a) b = MatMul(c, w) d = Softmax(b)", [["a", "c", "b", "d"]]),
    ],
    ids=["in parallel", "alternating"],
)
def test_cube_and_vector_work_take_two_streams_only_if_they_can_overlap(proven, nodes, expected):
    source = onnx_model(
        f"g (float[512,512] x, float[1024,1024] z) => (float[] b, float[] d) {{ {nodes} }}", w=floats(512, 512) / 16
    )
    assert sorted(lanes(proven(source, tolerance=1e-4).model)) == expected
