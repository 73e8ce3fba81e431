import numpy as np
import pytest

import npulab
from tests.support.onnx_models import onnx_model
from tests.support.training import assert_same_weights, batch_of, descend, forward, mlp, mlp_weights

X = {"x": batch_of()["x"]}


def output_of(runtime, model, inputs=X, **options):
    shapes = {name: array.shape for name, array in inputs.items()}
    with runtime.load(npulab.compile(model, input_shapes=shapes, **options)) as loaded:
        (output,) = npulab.run(loaded, inputs).outputs.values()
    return output


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adamw"])
def test_training_goes_on_where_the_last_call_stopped(optimizer):
    runtime = npulab.Runtime(ranks=2)
    for steps in (1, 2):
        resumed = npulab.train(mlp(), batch_of(), optimizer=optimizer, steps=steps, runtime=runtime)
    straight = npulab.train(mlp(), batch_of(), optimizer=optimizer, steps=3, ranks=2)
    assert_same_weights(resumed.weights, straight.weights, atol=0)
    assert_same_weights(runtime.variables(1), runtime.variables(0), atol=0)


def test_a_thawed_parameter_takes_adamws_first_step():
    runtime = npulab.Runtime()
    npulab.train(mlp(), batch_of(), optimizer="adamw", steps=5, freeze=["b0"], runtime=runtime)
    thawed = npulab.train(mlp(), batch_of(), optimizer="adamw", lr=0.1, runtime=runtime).weights["b0"]
    np.testing.assert_allclose(abs(thawed - mlp_weights()["b0"] * (1 - 0.1 * 0.01)), 0.1, rtol=1e-4)


@pytest.mark.parametrize(("constants", "steps_seen"), [("runtime", 2), ("model", 0)])
def test_a_model_sees_what_another_trained_only_if_its_constants_belong_to_the_runtime(constants, steps_seen):
    runtime = npulab.Runtime()
    npulab.train(mlp(), batch_of(), lr=0.5, steps=2, runtime=runtime)
    weights, _ = descend(mlp_weights(), batch_of(), 0.5, steps_seen)
    np.testing.assert_allclose(output_of(runtime, mlp(), constants=constants), forward(weights, X["x"])[-1], atol=2e-6)


@pytest.mark.parametrize(("constants", "kept"), [("runtime", ["b0", "b1", "w0", "w1"]), ("model", [])])
def test_only_the_runtimes_constants_outlive_their_model(constants, kept):
    runtime = npulab.Runtime()
    output_of(runtime, mlp(), constants=constants)
    assert sorted(runtime.variables()) == kept


def test_the_first_model_to_declare_a_variable_gives_its_values():
    runtime, zeros = npulab.Runtime(), {name: 0 * weight for name, weight in mlp_weights().items()}
    output_of(runtime, mlp(weights=zeros), constants="runtime")
    assert not output_of(runtime, mlp(), constants="runtime").any()


def scaling(contents):
    return npulab.parse_graph(
        f"x = Input(type=f32[2])\nw = Variable(initial={contents}, name='w')\ny = Mul(x, w)\nreturn y"
    )


def test_a_weightless_model_leaves_a_variables_values_to_a_later_one():
    runtime = npulab.Runtime()
    runtime.load(npulab.compile(scaling("f32[2](...)")))
    assert output_of(runtime, scaling("f32[2](3)"), {"x": np.float32([1, 2])}).tolist() == [3, 6]


def test_a_variable_of_another_type_is_refused():
    runtime = npulab.Runtime()
    runtime.load(npulab.compile(scaling("f32[2](3)")))
    with pytest.raises(npulab.InputError, match=r"variable 'w' as f32\[1\], but the runtime holds a f32\[2\]"):
        runtime.load(npulab.compile(scaling("f32[1](3)")))


@pytest.mark.parametrize(
    ("op", "first", "second", "expected"),
    [("Gather", np.int64([0, 0]), np.int64([1, 0]), [2, 1]), ("Mul", np.float32(2), np.float32(3), [3, 6])],
)
def test_scalars_and_indices_are_not_shared_by_the_names_that_exporters_give_them(op, first, second, expected):
    runtime, text = npulab.Runtime(), f"g (float[2] x) => (float[2] y) {{ y = {op}(x, val_0) }}"
    for values in (first, second):
        output = output_of(runtime, onnx_model(text, val_0=values), {"x": np.float32([1, 2])}, constants="runtime")
    assert output.tolist() == expected


def test_an_assignment_is_seen_by_the_next_step_and_the_next_run():
    model = npulab.compile(
        npulab.parse_graph("""
            x = Input(type=f32[1])
            total = Variable(initial=f32[1](10), name="total")
            more = Add(total, x)
            stored = Assign(total, more)
            return stored
        """)
    )
    runtime = npulab.Runtime()
    loaded = runtime.load(model)
    assert [npulab.run(loaded, {"x": [1.0]}, steps=3).outputs["stored"].item() for _ in range(2)] == [13, 16]
    assert runtime.variables()["total"].item() == 16


def test_a_variable_that_is_looked_up_is_a_copy():
    runtime = npulab.Runtime()
    runtime.load(npulab.compile(scaling("f32[2](3)")))
    runtime.variables()["w"][:] = 0
    assert runtime.variables()["w"].tolist() == [3, 3]


def test_a_small_variable_takes_a_block_and_its_guard_space():
    assert npulab.compile(scaling("f32[1](3)")).memory["variables"] == 1536


def test_a_timing_only_run_trains_nothing():
    runtime = npulab.Runtime()
    npulab.train(mlp(), batch_of(), runtime=runtime, timing_only=True)
    assert_same_weights({name: runtime.variables()[name] for name in mlp_weights()}, mlp_weights(), atol=0)
