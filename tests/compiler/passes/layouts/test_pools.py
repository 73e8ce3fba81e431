"""The bytes of blocked tensors, weights and variables."""

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Weight
from npulab.compiler.graph.registry import OPS
from npulab.compiler.ops.training import Assignment
from npulab.simulator.program.tensors import Layout
from tests.support.cnns import inputs_of, kernels, network
from tests.support.formats import laid_out
from tests.support.onnx_models import LIGHT_NETWORKS, assert_close, floats, runtime_outputs

X = {"x": (2, 3, 5, 4)}
FILTERS = {"w": floats(20, 3, 3, 2) / 4, "d": floats(20, 1, 2, 2) / 2}
SEPARABLE = "a = Conv(x, w); b = Sigmoid(a); y = Conv<group=20>(b, d)"
BATCH = {"x": floats(4, 3, 5, 4), "target": floats(4, 20, 2, 2)}


def separable(batch=2, outputs="y", **filters):
    return network(SEPARABLE, {"x": (batch, 3, 5, 4)}, outputs, **FILTERS | filters)


def bytes_after_a_run(source, **options):
    """By tensor name. No memory is reused, so every tensor is still there."""
    model = npulab.compile(source, memory="unshared", disable_passes="fusion", **options)
    loaded = npulab.Runtime().load(model)
    npulab.run(loaded, inputs_of(source))
    operands = (operand for task in kernels(model) for operand in task.reads)
    return {operand.tensor: loaded.programs[0].view(operand) for operand in operands}


def test_the_pools_hold_each_tensor_in_its_layout_with_zeros_for_padding():
    held, inputs = bytes_after_a_run(separable()), inputs_of(separable())
    exact = {"x/NC1HWC0": (inputs["x"], "NC1HWC0"), "w": (FILTERS["w"], "FRACTAL_Z"), "d": (FILTERS["d"], "C1HWNCoC0")}
    for name, (values, layout) in exact.items():
        np.testing.assert_array_equal(held[name], laid_out(values, layout), strict=True)
    for name, values in runtime_outputs(separable(outputs="a, b"), inputs).items():  # though Sigmoid(0) is not 0
        np.testing.assert_allclose(held[name], laid_out(values, "NC1HWC0"), atol=1e-5, strict=True)


def test_a_float16_matrix_lies_in_fractal_nz():
    matrix = floats(100, 40)
    held = bytes_after_a_run(network("y = MatMul(x, m)", {"x": (2, 100)}, m=matrix), precision="fp16")
    (stored,) = (array for array in held.values() if array.ndim == 4)
    np.testing.assert_array_equal(stored, laid_out(matrix.astype(np.float16), "FRACTAL_NZ"), strict=True)


def convolving(contents):
    return npulab.parse_graph(
        f"x = Input(type=f32[1,3,4,4])\nw = Constant(weight=f32[5,3,2,2]({contents}))\ny = Conv(x, w)\nreturn y"
    )


def test_a_filled_weight_leaves_its_padding_zero_also_when_read_from_a_file(tmp_path):
    npulab.compile(convolving("2")).save(tmp_path / "model.npum")
    (weight,) = npulab.compile(tmp_path / "model.npum").weights
    np.testing.assert_array_equal(weight.load(), laid_out(np.full((5, 3, 2, 2), 2), "FRACTAL_Z"))


def test_stored_weights_come_back_from_a_file_in_their_layouts(tmp_path):
    npulab.compile(separable()).save(tmp_path / "model.npum")
    inputs = inputs_of(separable())
    assert_close(npulab.run(tmp_path / "model.npum", inputs).outputs, runtime_outputs(separable(), inputs))


def test_a_weightless_convolution_can_be_timed():
    assert npulab.run(convolving("..."), timing_only=True).summary["violations"] == []


def test_a_timing_only_run_reads_no_filters(monkeypatch):
    read, load = [], Weight.load
    monkeypatch.setattr(Weight, "load", lambda weight, rank=None: read.append(weight.type) or load(weight, rank))
    source = network("y = Conv(x, w)", {"x": (1, 40, 4, 4)}, w=(40, 40, 3, 3))
    npulab.run(source, timing_only=True)
    assert read == []
    npulab.run(source)
    assert [type.layout for type in read] == ["FRACTAL_Z"]


def test_the_file_of_a_model_with_filled_weights_stays_small(tmp_path):
    npulab.compile(LIGHT_NETWORKS / "light_vgg19.onnx").save(tmp_path / "vgg.npum")
    assert (tmp_path / "vgg.npum").stat().st_size < 200_000


def test_dropout_draws_the_same_in_any_layout():
    graph = npulab.parse_graph("""
        x = Input(type=f32[2,3,4,4])
        a = MaxPool(x, kernel_shape=(2, 2))
        b, kept = Dropout(a)
        y = MaxPool(b, kernel_shape=(1, 1))
        return y
    """)
    model = npulab.compile(graph)
    assert [task.reads[0].type.layout for task in kernels(model) if task.op == "Dropout"] == ["NC1HWC0"]
    assert_close(npulab.run(model).outputs, npulab.run(graph, disable_passes="layouts").outputs, tolerance=0)


def types_of(run, op):
    rows = [row for row in run.tasks.to_pylist() if row["op"] == op and row["rank"] == row["step"] == 0]
    return [type for row in rows for type in row["input_types"]]


@pytest.mark.parametrize("precision", ["keep", "mixed"])
def test_a_filter_its_gradient_its_reduce_and_its_optimiser_state_share_one_layout(precision):
    run = npulab.train(separable(), BATCH, ranks=2, optimizer="momentum", precision=precision)
    blocked = ["f32[2,2,2,1,16,16] C1HWNCoC0 of [20,1,2,2]", "f32[6,2,16,16] FRACTAL_Z of [20,3,3,2]"]
    assert sorted(types_of(run, "AllReduce")) == blocked
    assert sorted(types_of(run, "ApplyMomentum")) == sorted(blocked * 3)
    assert not [type for type in types_of(run, "TransData") if "[20," in type]


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adamw"])
def test_trained_weights_and_variables_come_in_the_sources_layout(optimizer):
    runtimes = npulab.Runtime(ranks=2), npulab.Runtime(ranks=2)
    blocked, plain = (
        npulab.train(separable(), BATCH, optimizer=optimizer, steps=2, runtime=runtime, disable_passes=disabled)
        for runtime, disabled in zip(runtimes, ((), "layouts"), strict=True)
    )
    assert_close(blocked.weights, plain.weights, tolerance=0)
    for name in runtimes[1].variables():
        np.testing.assert_array_equal(runtimes[0].variables()[name], runtimes[1].variables()[name], strict=True)


@pytest.mark.parametrize("order", [["layouts", (), "layouts"], [(), "layouts", ()]])
def test_training_goes_on_in_another_layout(order):
    runtime = npulab.Runtime()
    for disabled in order:
        resumed = npulab.train(separable(4), BATCH, optimizer="adamw", runtime=runtime, disable_passes=disabled)
        assert resumed.summary["violations"] == []
    straight = npulab.train(separable(4), BATCH, optimizer="adamw", steps=3, disable_passes="layouts")
    assert_close(resumed.weights, straight.weights, tolerance=0)


def test_models_that_are_loaded_together_each_see_a_variable_in_their_own_layout():
    runtime, x = npulab.Runtime(), {"x": np.ones((20, 3, 3, 2), np.float32)}
    reader = runtime.load(npulab.compile(network("y = Mul(x, w)", {"x": x["x"].shape}, **FILTERS), constants="runtime"))
    convolver = runtime.load(npulab.compile(separable(), constants="runtime"))
    for _ in range(2):
        weights = npulab.train(separable(4), BATCH, runtime=runtime).weights
        np.testing.assert_array_equal(npulab.run(reader, x).outputs["y"], weights["w"])
        inputs = inputs_of(separable())
        assert_close(npulab.run(convolver, inputs).outputs, runtime_outputs(separable(**weights), inputs))


@pytest.mark.parametrize(("target", "shape"), [("w", "2,3,1,1"), ("flat", "6")])
def test_an_assignment_reaches_filters_and_not_a_converted_copy(target, shape):
    model = npulab.compile(
        npulab.parse_graph(f"""
            x = Input(type=f32[1,3,1,1])
            new = Input(type=f32[{shape}])
            w = Variable(initial=f32[2,3,1,1](1), name="w")
            y = Conv(x, w)
            flat = Reshape(w, shape=(6,))
            stored = Assign({target}, new)
            return y, stored
        """)
    )
    inputs = {port.name: np.full(port.operand.type.shape, 2, np.float32) for port in model.inputs}
    assert [npulab.run(model, inputs, steps=steps).outputs["y"].max() for steps in (1, 2)] == [6, 12]


def test_a_custom_update_that_cannot_reach_its_variable_in_place_is_refused(request):
    class Halve(Assignment):
        def infer(self, variable):
            return variable

        def layouts(self, inputs, outputs):
            return Layout.FRACTAL_NZ, Layout.FRACTAL_NZ

    request.addfinalizer(lambda: OPS.pop("Halve"))
    graph = npulab.parse_graph("""
        w = Variable(initial=f32[6](1), name="w")
        matrix = Reshape(w, shape=(2, 3))
        halved = Halve(matrix)
        return halved
    """)
    with pytest.raises(npulab.InputError, match=r"\(Halve\) needs 'matrix' in place as FRACTAL_NZ, but it lies as ND"):
        npulab.compile(graph)


def test_ranks_whose_graphs_keep_a_shared_parameter_in_different_layouts_are_refused():
    weight, shape = {"w": floats(16, 16, 2, 2)}, {"x": (1, 16, 2, 2)}
    models = [network(f"y = {op}(x, w)", shape, **weight) for op in ("Conv", "Mul")]
    with pytest.raises(npulab.InputError, match=r"'w/reduced' in different layouts, FRACTAL_Z and ND"):
        npulab.train(models, replicas={"w": [[0, 1]]}, timing_only=True)
