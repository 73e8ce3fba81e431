"""What an ONNX model learns and what it keeps, against worked examples."""

import numpy as np
import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights

ABOVE = np.triu(np.ones((4, 4), np.float32), 1)
ADDED = "masked = Add(scores, mask)  y = Softmax(masked)"
MASKS = {
    "minus infinity": (ADDED, np.where(ABOVE, -np.inf, 0)),
    "the lowest float": (ADDED, ABOVE * np.finfo(np.float32).min),
    "minus 10,000, with a slope": (ADDED, np.where(ABOVE, -1e4, floats(4, 4))),
    "one row": (ADDED, ABOVE[1] * -1e9),
    "a view": ("flat = Flatten(mask)  masked = Add(scores, flat)  y = Softmax(masked)", ABOVE * -1e9),
    "a spelt-out softmax": (
        "m = Add(scores, mask)  e = Exp(m)  s = ReduceSum(e)  y = Div(e, s)",
        np.where(ABOVE, -np.inf, 0)[1],
    ),
    "rows picked by position": (
        "at = Constant<value_ints=[0, 1, 2, 3]>()  rows = Gather(mask, at)  m = Add(scores, rows)  y = Softmax(m)",
        ABOVE * -1e9,
    ),
    "minus 100": (ADDED, ABOVE * -100),
    "on a weight": ("pruned = Mul(w, mask)  y = MatMul(scores, pruned)", 1 - ABOVE),
    "ones": ("masked = Mul(scores, mask)  y = Softmax(masked)", 1 - ABOVE),
}


@pytest.mark.parametrize(("nodes", "mask"), MASKS.values(), ids=MASKS)
def test_a_mask_is_no_parameter_but_a_bias_beside_it_is(nodes, mask):
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ product = MatMul(x, w)  scores = Add(product, bias)  {nodes} }}"
    weights = {"w": floats(4, 4), "bias": np.zeros((4, 4), np.float32), "mask": np.float32(mask)}
    run = npulab.train(onnx_model(text, **weights), batch_of(4, 4))
    assert run.summary["trained"] == ["bias", "w"]
    np.testing.assert_array_equal(run.weights["mask"], weights["mask"])


def norm_weights(*suffixes):
    values = {"scale": floats(3), "bias": floats(3, seed=1), "mean": floats(3, seed=2), "var": floats(3, seed=3) ** 2}
    return {name + suffix: array for name, array in values.items() for suffix in suffixes}


@pytest.mark.parametrize(
    ("beside", "freeze"),
    [("", ["mean", "var"]), ("z = BatchNormalization<training_mode=1>(x, scale2, bias2, mean2, var2)", [])],
)
def test_a_frozen_batch_norm_uses_and_keeps_its_statistics(beside, freeze):
    outputs = "float[8, 3] y" + ", float[8, 3] z" * bool(beside)
    text = f"g (float[8, 3] x) => ({outputs}) {{ y = BatchNormalization(x, scale, bias, mean, var) {beside} }}"
    batch, weights = batch_of(8, 3), norm_weights("")
    unit = (batch["x"] - weights["mean"]) / np.sqrt(weights["var"] + 1e-5)
    grad = 2 * (unit * weights["scale"] + weights["bias"] - batch["target"]) / unit.size
    expected = weights | {"scale": weights["scale"] - (grad * unit).sum(0), "bias": weights["bias"] - grad.sum(0)}
    found = npulab.train(onnx_model(text, **norm_weights("", "2")), batch, lr=1, freeze=freeze).weights
    assert_same_weights({name: found[name] for name in expected}, expected, atol=1e-4)


def test_a_batch_norm_that_runs_twice_moves_its_statistics_twice():
    norm = "BatchNormalization<momentum=0.5>({}, scale, bias, mean, var)"
    nodes = f"a = {norm.format('x')}  n = Neg(x)  b = {norm.format('n')}  y = Add(a, b)"
    text = f"g (float[8, 3] x) => (float[8, 3] y) {{ {nodes} }}"
    batch, weights = batch_of(8, 3), norm_weights("")
    found = npulab.train(onnx_model(text, **weights), batch).weights
    np.testing.assert_allclose(found["mean"], (weights["mean"] - batch["x"].mean(0)) / 4, atol=1e-6)
    np.testing.assert_allclose(found["var"], weights["var"] / 4 + batch["x"].var(0) * 3 / 4, atol=1e-6)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_ignored_targets_count_for_nothing_on_whichever_rank_they_fall(ranks):
    x, target = batch_of()["x"], np.array([3, 0, -100, 7, -100, -100, -100, 3])
    run = npulab.train(mlp(), {"x": x, "target": target}, loss="cross-entropy", lr=0.5, steps=2, ranks=ranks)
    weights, losses = descend(mlp_weights(), {"x": x[target >= 0], "target": target[target >= 0]}, 0.5, steps=2)
    assert_same_weights(run.weights, weights)
    assert run.summary["loss"] == pytest.approx(losses, rel=1e-6)


def test_a_batch_of_ignored_targets_alone_is_refused():
    with pytest.raises(npulab.InputError, match="every target is -100"):
        npulab.train(mlp(), batch_of() | {"target": np.full(8, -100)}, loss="cross-entropy")


def test_training_that_goes_on_in_a_later_call_drops_other_units():
    graph = npulab.parse_graph("""
        x = Input(type=f32[1,64])
        w = Constant(weight=f32[64](1), name="w")
        kept, mask = Dropout(x)
        y = Mul(kept, w)
        return y
    """)
    runtime, batch = npulab.Runtime(), batch_of(1, 64)
    losses = [npulab.train(graph, batch, lr=0, runtime=runtime).summary["loss"][0] for _ in range(2)]
    assert losses == npulab.train(graph, batch, lr=0, steps=2).summary["loss"]
    assert losses[0] != losses[1]
