"""Several ranks give what one rank gives, or say why they cannot."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights

SCALED = "p = MatMul(x, w)  y = Mul(p, other)"
ATTENDING = "p = MatMul(x, w)  keys = Transpose(other)  s = MatMul(p, keys)  y = MatMul(s, other)"
OTHER_INPUTS = {
    "gains that would broadcast if cut": ("float[N, 2] x, float[C] other", SCALED, (2,)),
    "gains of a fixed size": ("float[N, 2] x, float[2] other", SCALED, (2,)),
    "gains beside a fixed batch": ("float[4, 2] x, float[C] other", SCALED, (2,)),
    "one row for all": ("float[N, 2] x, float[M, 2] other", SCALED, (1, 2)),
    "a weight for each sample": ("float[N, 2] x, float[M, 1] other", SCALED, (8, 1)),
    "a memory as long as the batch": ("float[M, 2] other, float[N, 2] x", ATTENDING, (8, 2)),
    "a batch on the second axis": (
        "float[N, 2] x, float[2, M] other",
        "p = MatMul(x, w)  turned = Transpose(other)  y = Mul(p, turned)",
        (2, 8),
    ),
}


@pytest.mark.parametrize(("inputs", "nodes", "shape"), OTHER_INPUTS.values(), ids=OTHER_INPUTS)
def test_an_input_is_cut_only_where_it_holds_the_batch(inputs, nodes, shape):
    def model(declared):
        return onnx_model(f"g ({declared}) => (float[N, 2] y) {{ {nodes} }}", w=floats(2, 2))

    batch = batch_of(8, 2) | {"other": floats(*shape, seed=5)}
    alone, shared = npulab.train(model(inputs.replace("[4", "[N")), batch), npulab.train(model(inputs), batch, ranks=2)
    assert_same_weights(shared.weights, alone.weights, atol=1e-5)
    assert shared.summary["loss"] == pytest.approx(alone.summary["loss"], rel=1e-5)


def test_a_layer_that_starts_at_zero_does_not_hide_a_wrong_cut():
    nodes = ATTENDING.replace("y =", "z =") + "  y = MatMul(z, head)"
    weights = {"w": floats(2, 2), "head": np.zeros((2, 2), np.float32)}
    model = onnx_model(f"g (float[N, 2] x, float[M, 2] other) => (float[N, 2] y) {{ {nodes} }}", **weights)
    batch = batch_of(8, 2) | {"other": floats(8, 2, seed=5)}
    alone, shared = (npulab.train(model, batch, ranks=ranks, steps=2).weights for ranks in (1, 2))
    assert_same_weights(shared, alone, atol=1e-5)


def test_an_input_that_may_or_may_not_hold_the_batch_is_refused_until_its_shape_is_given():
    nodes = ATTENDING.replace("y =", "z =") + "  noise = RandomNormalLike<scale=0.0>(z)  y = Add(z, noise)"
    model = onnx_model(f"g (float[N, 2] x, float[M, 2] other) => (float[N, 2] y) {{ {nodes} }}", w=floats(2, 2))
    batch = batch_of(8, 2) | {"other": floats(8, 2, seed=5)}
    with pytest.raises(npulab.InputError, match=r"'other' may hold a batch of 8.*--input-shape"):
        npulab.train(model, batch, ranks=2)
    shared = npulab.train(model, batch, ranks=2, input_shapes={"other": (8, 2)})
    assert_same_weights(shared.weights, npulab.train(model, batch).weights, atol=1e-5)


@pytest.mark.parametrize(
    "second",
    ["./m.onnx", Path("m.onnx"), "link.onnx", "copy.onnx", mlp()],
    ids=["spelling", "path", "link", "copy", "proto"],
)
def test_one_model_under_two_names_trains_as_one(second, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(mlp(), "m.onnx")
    Path("link.onnx").symlink_to("m.onnx")
    shutil.copy("m.onnx", "copy.onnx")
    run = npulab.train(["m.onnx", second], batch_of(), lr=0.5, steps=2)
    for weights in run.rank_weights:
        assert_same_weights(weights, descend(mlp_weights(), batch_of(), 0.5, 2)[0])


def halves():
    """`b0` is cut and `b1` whole, and both start at zero."""
    weights = mlp_weights() | {"b0": np.zeros(8, np.float32), "b1": np.zeros(8, np.float32)}
    text = """half (float[N, 8] x) => (float[N, 8] y) {
        p = MatMul(x, w0)  s = Add(p, b0)  h = Tanh(s)  partial = MatMul(h, w1)
        whole = npulab.AllReduce<groups=[0, 1]>(partial)  t = Add(whole, b1)  y = Tanh(t)
    }"""
    parts = ({"w0": weights["w0"][:, cut], "b0": weights["b0"][cut], "w1": weights["w1"][cut]} for cut in np.s_[:4, 4:])
    return [onnx_model(text, **(weights | part)) for part in parts], weights


def test_a_weight_that_tensor_parallel_ranks_all_hold_is_refused_until_its_replicas_are_named():
    models, weights = halves()
    with pytest.raises(npulab.InputError, match=r"same values of 'b1', so.*replicas=\{'b1': \[\[0, 1\]\]\}"):
        npulab.train(models, batch_of())
    first, second = npulab.train(models, batch_of(), lr=0.5, replicas={"b1": [[0, 1]]}).rank_weights
    expected, _ = descend(weights, batch_of(), 0.5)
    np.testing.assert_allclose(
        [np.concatenate([first["b0"], second["b0"]]), second["b1"]], [expected["b0"], expected["b1"]], atol=1e-6
    )
    assert npulab.train(models, batch_of(), replicas={"b1": [[0], [1]]}).summary["violations"] == []


def test_copies_that_start_from_different_values_are_refused():
    other = mlp(weights=mlp_weights() | {"b1": floats(8, seed=9)})
    with pytest.raises(npulab.InputError, match=r"ranks \[0, 1\] train 'b1' together, but start from different"):
        npulab.train([mlp(), other], batch_of(), data_parallel=[[0, 1]])


@pytest.mark.parametrize("groups", [[[0, 1], [2, 3]], [[0, 1]]])
def test_replicas_may_not_part_a_data_parallel_group(groups):
    with pytest.raises(npulab.InputError, match=r"replicas of 'b0' part the data-parallel ranks \[0, 1, 2, 3\]"):
        npulab.train(mlp(), batch_of(), ranks=4, replicas={"b0": groups})
