import numpy as np
import pytest

import npulab
from npulab.profiling.run.selection import select
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import (
    assert_same_weights,
    batch_of,
    descend,
    loss_and_gradients,
    mlp,
    mlp_weights,
    rows_of,
)

BATCHES = {"mse": batch_of(), "cross-entropy": batch_of() | {"target": np.array([3, 0, 7, 7, 1, 2, 5, 3])}}


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("loss", BATCHES)
def test_any_number_of_ranks_descends_the_gradient_of_the_global_batch(loss, ranks):
    run = npulab.train(mlp(), BATCHES[loss], ranks=ranks, loss=loss, lr=0.5, steps=3)
    weights, losses = descend(mlp_weights(), BATCHES[loss], 0.5, steps=3)
    assert_same_weights(run.weights, weights)
    assert run.summary["loss"] == pytest.approx(losses, rel=1e-6)
    assert run.summary["violations"] == []


@pytest.mark.parametrize("memory", ["packed", "blocks", "unshared"])
@pytest.mark.parametrize("streams", ["auto", "engine", "single"])
def test_the_weights_depend_on_no_policy_and_no_timing(streams, memory):
    options = {"streams": streams, "memory": memory, "jitter": 1, "bucket_mb": 0.0002}
    run = npulab.train(mlp(3), batch_of(), ranks=2, lr=0.5, steps=2, **options)
    assert_same_weights(run.weights, descend(mlp_weights(3), batch_of(), 0.5, steps=2)[0])
    assert run.summary["violations"] == []


def test_momentum_keeps_nine_tenths_of_its_velocity():
    weights = mlp_weights()
    velocity = dict.fromkeys(weights, 0)
    for _ in range(3):
        for name, grad in loss_and_gradients(weights, batch_of())[1].items():
            velocity[name] = 0.9 * velocity[name] + grad
            weights[name] = weights[name] - 0.01 * velocity[name]
    assert_same_weights(npulab.train(mlp(), batch_of(), optimizer="momentum", steps=3).weights, weights)


def test_adamw_corrects_its_moments_and_decays_the_weights():
    weights = mlp_weights()
    mean, square = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step in (1, 2, 3):
        for name, grad in loss_and_gradients(weights, batch_of())[1].items():
            mean[name], square[name] = 0.9 * mean[name] + 0.1 * grad, 0.999 * square[name] + 0.001 * grad**2
            move = mean[name] / (1 - 0.9**step) / (np.sqrt(square[name] / (1 - 0.999**step)) + 1e-8)
            weights[name] = weights[name] - 0.001 * (move + 0.01 * weights[name])
    assert_same_weights(npulab.train(mlp(), batch_of(), optimizer="adamw", steps=3).weights, weights)


@pytest.mark.parametrize(("patterns", "frozen"), [(["w0"], ["w0"]), (["b*"], ["b0", "b1"]), (["?0"], ["w0", "b0"])])
def test_a_frozen_parameter_is_neither_updated_nor_reduced(patterns, frozen):
    run = npulab.train(mlp(), batch_of(), ranks=2, lr=0.5, steps=2, freeze=patterns, bucket_mb=0)
    assert_same_weights(run.weights, descend(mlp_weights(), batch_of(), 0.5, 2, frozen)[0])
    assert len(rows_of(run, op="AllReduce")) == len(rows_of(run, op="ApplySGD")) == 4 - len(frozen)


def train_once(nodes, ranks=1, freeze=(), **weights):
    """One step of size 1 from x = 1 toward 0, in which each output's gradient is the output itself."""
    model = onnx_model(f"g (float[N, 2] x) => (float[N, 2] y) {{ {nodes} }}", **weights)
    batch = {"x": np.ones((2, 2), np.float32), "target": np.zeros((2, 2), np.float32)}
    run = npulab.train(model, batch, ranks=ranks, lr=1, freeze=freeze)
    assert run.summary["violations"] == []
    return {name: weight.tolist() for name, weight in run.weights.items()}


ONES = np.ones(2, np.float32)
FILLED = "s = Constant<value_ints=[2]>()  w = ConstantOfShape<value=float[1] {3}>(s)"
PARAMETERS = {
    "equal weights stay apart": ("p = Mul(x, a)  y = Add(p, b)", {"a": 2 * ONES, "b": 2 * ONES}, {"a": -2, "b": -2}),
    "two share one gradient": ("c = Add(a, b)  y = Mul(x, c)", {"a": ONES, "b": 2 * ONES}, {"a": -2, "b": -1}),
    "one is used twice": ("p = Mul(x, w)  y = Add(p, w)", {"w": ONES}, {"w": -3}),
    "one is repeated": ("v = Identity(w)  p = Mul(x, v)  y = Add(p, w)", {"w": ONES}, {"w": -3}),
    "one could be folded": ("v = Neg(w)  y = Mul(x, v)", {"w": ONES}, {"w": 0}),
    "one is a fill": (f"{FILLED}  y = Add(x, w)", {}, {"w": -1}),
    "a scalar is none": ("p = Mul(x, k)  y = Add(p, w)", {"k": np.float32(2), "w": ONES}, {"w": -2}),
    "an integer is none": (
        "k = Cast<to=1>(i)  p = Mul(x, k)  y = Add(p, w)",
        {"i": np.array([2, 2]), "w": ONES},
        {"w": -2},
    ),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("nodes", "weights", "trained"), PARAMETERS.values(), ids=PARAMETERS)
def test_parameters_are_found_before_any_pass_and_never_merged(nodes, weights, trained, ranks):
    assert train_once(nodes, ranks, **weights) == {name: [value, value] for name, value in trained.items()}


def test_batch_norm_uses_the_statistics_of_the_batch_and_moves_the_running_ones():
    weights = {"scale": floats(3), "bias": floats(3, seed=1), "mean": floats(3, seed=2), "var": np.ones(3, np.float32)}
    text = "g (float[8, 3] x) => (float[8, 3] y) { y = BatchNormalization<momentum=0.75>(x, scale, bias, mean, var) }"
    batch = batch_of(8, 3)
    x = batch["x"]
    unit = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
    grad = 2 * (unit * weights["scale"] + weights["bias"] - batch["target"]) / x.size
    expected = {
        "scale": weights["scale"] - (grad * unit).sum(0),
        "bias": weights["bias"] - grad.sum(0),
        "mean": 0.75 * weights["mean"] + 0.25 * x.mean(0),
        "var": 0.75 + 0.25 * x.var(0),
    }
    assert_same_weights(npulab.train(onnx_model(text, **weights), batch, lr=1).weights, expected)


def test_a_batch_norm_may_have_no_running_statistics():
    graph = npulab.parse_graph("""
        x = Input(type=f32[2,1])
        scale = Constant(weight=f32[1](2), name="scale")
        bias = Constant(weight=f32[1](1), name="bias")
        y = BatchNormalization(x, scale, bias, training_mode=True, epsilon=0.0)
        return y
    """)
    run = npulab.train(graph, {"x": [[0.0], [4.0]], "target": [[0.0], [0.0]]}, lr=1)
    assert_same_weights(run.weights, {"scale": np.array([-2]), "bias": np.array([-1])})


def test_half_precision_weights_keep_their_dtype_and_have_wide_optimiser_state():
    model = onnx_model("g (float16[2, 2] x) => (float16[2, 2] y) { y = Mul(x, w) }", w=np.ones(2, np.float16))
    runtime = npulab.Runtime()
    batch = {"x": np.ones((2, 2), np.float16), "target": np.zeros((2, 2), np.float16)}
    weight = npulab.train(model, batch, optimizer="momentum", lr=0.25, runtime=runtime).weights["w"]
    assert (weight.dtype, weight.tolist()) == (np.float16, [0.75, 0.75])
    assert runtime.variables()["optimizer/w/velocity"].dtype == np.float32


NO_GRADIENT = "p = Mul(x, a)  [odd] d = Det(p)  y = Mul(d, b)"


def with_determinant():
    text = f"g (float[2, 2] x) => (float[2] y) {{ {NO_GRADIENT} }}"
    return onnx_model(text, a=ONES, b=ONES), {"x": np.diag(np.float32([1, 2])), "target": 0 * ONES}


def test_an_op_without_a_gradient_is_named_with_its_node():
    with pytest.raises(npulab.InputError, match=r"node 'odd': Det has no gradient\n.*freeze"):
        npulab.train(*with_determinant())


def test_an_op_needs_no_gradient_once_the_parameters_before_it_are_frozen():
    run = npulab.train(*with_determinant(), freeze=["a"], lr=1)
    assert_same_weights(run.weights, {"a": ONES, "b": -3 * ONES})


def test_the_loss_can_be_taken_on_an_inner_tensor():
    run = npulab.train(mlp(3), batch_of(), outputs=["h2"], lr=0.5)
    assert_same_weights(run.weights, descend(mlp_weights(2), batch_of(), 0.5)[0])


def test_a_loss_that_is_not_finite_is_none():
    batch = batch_of() | {"target": np.full((8, 8), np.inf, np.float32)}
    assert npulab.train(mlp(), batch, ranks=2).summary["loss"] == [None]


def test_a_made_up_batch_gives_each_rank_its_own_rows():
    whole = npulab.train(mlp(), input_shapes={"x": (8, 8)}, loss="cross-entropy", lr=0.5, seed=3)
    split = npulab.train(mlp(), input_shapes={"x": (2, 8)}, loss="cross-entropy", lr=0.5, seed=3, ranks=4)
    assert_same_weights(split.weights, whole.weights)


def test_a_timing_only_run_has_the_trace_of_a_full_one_and_no_weights():
    full, timed = (npulab.train(mlp(), batch_of(), ranks=2, steps=2, timing_only=only) for only in (False, True))
    columns = ["step", "stream", "kind", "name", "start_ns", "end_ns"]
    for rank in range(2):
        found, wanted = (select(run).tasks(rank).select(columns).sort_by("stream") for run in (timed, full))
        assert found.equals(wanted)
    assert (timed.weights, timed.summary["loss"]) == ({}, [])
