"""What a frozen graph trains, and how. Each expected step is worked out by hand."""

import numpy as np
import pytest

import npulab
from tests.support.graph_text import const, node, placeholder
from tests.support.onnx_models import floats

X, TARGET, W = floats(4, 2), floats(4, 2, seed=1), np.float32([[1, 2], [3, -4]])
BATCH = {"x": X, "target": TARGET}
HIDDEN = placeholder() + const("w", "float_val: [1, 2, 3, -4]", 2, 2) + node("h", "MatMul", "x", "w")


def vector(name, values="[1, 2]"):
    return const(name, f"float_val: {values}", 2)


def variable(name, read="read"):
    return vector(name) + node(f"{name}/{read}", "Identity", name)


def moved(path, batch=BATCH, **options):
    """The names of the weights that a step changes."""
    before, after = (npulab.train(path, batch, lr=lr, **options).weights for lr in (0, 0.1))
    return sorted(name for name in before if not np.array_equal(before[name], after[name]))


def test_a_stopped_factor_is_a_constant_to_the_gradient(graph):
    path = graph(HIDDEN, node("s", "StopGradient", "h"), node("y", "Mul", "h", "s"))
    h = X @ W
    expected = W - 0.1 * X.T @ (2 * (h * h - TARGET) * h / h.size)
    np.testing.assert_allclose(npulab.train(path, BATCH, lr=0.1).weights["w"], expected, rtol=1e-5)


def test_a_gradient_passes_the_checks_on_its_way(graph):
    checks = node("c", "CheckNumerics", "h"), node("y", "Neg", "h", "^c")
    expected = W + 0.1 * X.T @ (2 * (-X @ W - TARGET) / X.size)
    weights = npulab.train(graph(HIDDEN, *checks), BATCH, lr=0.1, ranks=2).weights
    np.testing.assert_allclose(weights["w"], expected, rtol=1e-5)
    with pytest.raises(npulab.InputError, match="'h' holds a NaN"):
        npulab.train(graph(HIDDEN, *checks), BATCH | {"x": X * np.nan})


def test_a_stop_costs_an_image_no_transpose_and_no_time(graph):
    def convolved(name, x):
        return node(name, "Conv2D", x, "k", strides="list { i: [1, 1, 1, 1] }", padding='s: "SAME"')

    start = placeholder(dims=(1, 4, 4, 2)) + const("k", "float_val: [1, 2, 3, 4]", 1, 1, 2, 2) + convolved("c", "x")
    paths = (
        graph(start, node("s", op, "c"), convolved("y", "s"), name=f"{op}.pbtxt") for op in ("StopGradient", "Identity")
    )
    stopped, plain = (npulab.run(path).summary["step_ns"] for path in paths)
    assert stopped == plain


OWN_GRADIENT = """library { gradient { function_name: "f" gradient_func: "g" } function {
    signature { name: "f" input_arg { name: "a" } output_arg { name: "r" } } ret { key: "r" value: "a" } } }"""
REFUSED = {
    "forbids a gradient: not smooth": node("m", "PreventGradient", "h", message='s: "not smooth"'),
    "IdentityN has the gradient 'CustomGradient-7'": node(
        "m", "IdentityN", "h", "x", _gradient_op_type='s: "CustomGradient-7"'
    ),
    "Sign has the gradient 'Identity'": node("m", "Sign", "h", _gradient_op_type='s: "Identity"'),
    "FakeQuantWithMinMaxArgs has a straight-through gradient": node("m", "FakeQuantWithMinMaxArgs", "h"),
    "'f' has a gradient of its own": node("m", "f", "h") + OWN_GRADIENT,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_gradient_that_is_not_the_derivative_is_refused_only_where_training_meets_it(graph, cause):
    path = graph(HIDDEN, REFUSED[cause], vector("b"), node("y", "Add", "m", "b"))
    with pytest.raises(npulab.InputError, match=f"node 'm.*{cause}"):
        npulab.train(path, BATCH)
    assert moved(path, freeze=["w"]) == ["b"]


def test_a_safe_division_has_no_nan_in_its_gradient(graph):
    path = graph(HIDDEN, node("r", "Relu", "x"), node("y", "DivNoNan", "h", "r"))
    share = np.divide(1, X, out=np.zeros_like(X), where=X > 0)
    expected = W - 0.1 * X.T @ (2 * (X @ W * share - TARGET) * share / X.size)
    np.testing.assert_allclose(npulab.train(path, BATCH, lr=0.1).weights["w"], expected, rtol=1e-5)


@pytest.mark.parametrize("read", ["read", "ReadVariableOp", "MatMul/ReadVariableOp_1"])
@pytest.mark.parametrize("literal", [vector("c"), const("c", "float_val: 2", 40, 1, 2)], ids=["listed", "filled"])
def test_where_a_graph_shows_its_variables_no_other_constant_is_trained(graph, read, literal):
    total = const("axis", "int_val: 0", dtype="INT32") + node("m", "Mean", "c", "axis")
    path = graph(
        placeholder(),
        variable("v", read),
        literal,
        total,
        node("a", "Mul", "x", f"v/{read}"),
        node("y", "Add", "a", "m"),
    )
    assert moved(path) == moved(path, freeze=["c"]) == ["v"]


def test_a_constant_that_may_have_been_a_variable_is_trained(graph):
    table = const("table", "float_val: [1, 2, 3, 4]", 2, 2) + const("at", "int_val: 1", dtype="INT32")
    terms = node("row", "Gather", "table", "at"), node("sum", "AddN", "row", "v/read", "u/read/_0__cf__0")
    path = graph(placeholder(), table, variable("v"), vector("u/read/_0__cf__0"), *terms, node("y", "Mul", "x", "sum"))
    assert moved(path) == ["table", "u/read/_0__cf__0", "v"]


@pytest.mark.parametrize("read", ["read", "copy"], ids=["with traces", "without"])
def test_the_statistics_of_a_batch_norm_that_is_spelt_out_are_not_trained(graph, read):
    vectors = (variable(name, read) for name in ("a", "b", "c", "d"))
    norm = [
        const("epsilon", "float_val: 0.001") + node("sum", "AddV2", f"b/{read}", "epsilon"),
        node("root", "Rsqrt", "sum") + node("factor", "Mul", "root", f"c/{read}"),
        node("scaled", "Mul", "x", "factor") + node("centre", "Mul", f"a/{read}", "factor"),
        node("shift", "Sub", f"d/{read}", "centre") + node("y", "AddV2", "scaled", "shift"),
    ]
    assert moved(graph(placeholder(), *vectors, *norm)) == ["c", "d"]


def test_a_gradient_goes_through_the_batchs_statistics_of_a_norm_in_training_mode(graph):
    image = const("shape", "int_val: [4, 1, 1, 2]", 4, dtype="INT32") + node("image", "Reshape", "h", "shape")
    norm = node("y", "FusedBatchNormV3", "image", "scale", "offset", "none", "none", epsilon="f: 0.01")
    path = graph(HIDDEN, image, vector("scale"), vector("offset"), const("none", "", 0), norm)
    weights = npulab.train(path, {"x": X, "target": TARGET.reshape(4, 1, 1, 2)}, lr=0.1).weights
    h = X @ W
    spread = np.sqrt(h.var(0) + 0.01)
    unit = (h - h.mean(0)) / spread
    by_unit = 2 * (unit * [1, 2] + [1, 2] - TARGET) / h.size * [1, 2]
    by_h = (by_unit - by_unit.mean(0) - unit * (by_unit * unit).mean(0)) / spread
    np.testing.assert_allclose(weights["w"], W - 0.1 * X.T @ by_h, rtol=1e-5)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_fused_batch_norm_is_trained_in_the_mode_that_it_is_in(graph, is_training):
    vectors = vector("scale"), vector("offset"), vector("mean", "[0.5, -1]"), vector("variance", "[4, 9]")
    mode = f"b: {str(is_training).lower()}"
    norm = node(
        "y", "FusedBatchNormV3", "x", "scale", "offset", "mean", "variance", is_training=mode, epsilon="f: 0.01"
    )
    x, target = (each.reshape(4, 1, 1, 2) for each in (X, TARGET))
    weights = npulab.train(graph(placeholder(dims=x.shape), *vectors, norm), {"x": x, "target": target}, lr=0.1).weights
    mean, variance = (X.mean(0), X.var(0)) if is_training else (np.float32([0.5, -1]), np.float32([4, 9]))
    unit = (X - mean) / np.sqrt(variance + 0.01)
    slope = 2 * (unit * [1, 2] + [1, 2] - TARGET) / X.size
    np.testing.assert_allclose(weights["scale"], [1, 2] - 0.1 * (slope * unit).sum(0), rtol=1e-5)
    np.testing.assert_allclose(weights["offset"], [1, 2] - 0.1 * slope.sum(0), rtol=1e-5)
    assert is_training or (weights["mean"].tolist(), weights["variance"].tolist()) == ([0.5, -1], [4, 9])


def test_a_variable_with_no_dimensions_is_trained(graph):
    gain = const("gain", "float_val: 2") + node("gain/read", "Identity", "gain") + const("half", "float_val: 0.5")
    path = graph(placeholder(), gain, node("m", "Mul", "x", "gain/read"), node("y", "Mul", "m", "half"))
    weights = npulab.train(path, BATCH, lr=0.1).weights
    assert weights == pytest.approx({"gain": 2 - 0.1 * np.mean((X - TARGET) * X)})


def test_micro_batches_give_the_whole_batchs_step(graph):
    twice = {name: np.concatenate([array, -2 * array]) for name, array in BATCH.items()}
    run = npulab.train(graph(HIDDEN), twice, lr=0.1, micro_batch=4)
    expected = W - 0.1 * twice["x"].T @ (2 * (twice["x"] @ W - twice["target"]) / twice["x"].size)
    np.testing.assert_allclose(run.weights["w"], expected, rtol=1e-5)
    assert run.summary["micro_batches"] == 2
