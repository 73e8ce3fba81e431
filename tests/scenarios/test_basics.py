"""Plain graphs: order, ports, fusion, side effects and kernel flags."""

import numpy as np
import pytest

import npulab
from npulab import ops
from npulab.compiler.graph.registry import OPS
from npulab.simulator.program.tasks import Kernel
from tests.support.builds import data_tasks, events, lanes, op_types, ran, spans, unoptimised
from tests.support.devices import device_with
from tests.support.onnx_models import floats, of_x_and_z, onnx_model
from tests.support.proofs import OPTIMISED


def test_one_add_is_one_kernel_on_one_stream(proven):
    model = proven(of_x_and_z("y = Add(x, z)")).model
    assert (lanes(model), events(model), model.memory["activations"]) == ([["y"]], [], 0)


def test_a_tensor_that_is_read_twice_lives_until_its_last_reader(proven):
    source = of_x_and_z("a = Add(x, x) b = Add(a, z) c = Add(b, b) d = Add(c, x) e = Add(d, b) y = Add(e, a)")
    tasks = data_tasks(proven(source).model)
    places = {name: tasks[name].writes[0].offset for name in "abcde"}
    assert list(tasks) == list("abcdey")
    assert places["a"] not in map(places.get, "bcde")
    assert places["b"] not in map(places.get, "cd")


@pytest.mark.parametrize(
    ("length", "device"),
    [(250, device_with(task_slots=200)), pytest.param(2500, "910A", marks=pytest.mark.slow)],
    ids=["few slots", "thousands of nodes"],
)
def test_a_long_chain_is_split_over_streams_and_keeps_its_order(proven, length, device):
    names = [*(f"v{number}" for number in range(length - 1)), "y"]
    chain = (f"{new} = Sub(z, {old})" for old, new in zip(["x", *names], names, strict=False))
    proof = proven(of_x_and_z("\n".join(chain)), device=device)
    assert len(lanes(proof.model)) == len(events(proof.model)) + 1 > 1
    assert ran(proof.runs[0], "kernel") == names


def test_many_inputs_and_outputs_follow_port_order(proven):
    source = onnx_model("""g (float[1,3] a, float[2,3] b, float[3,3] c, float[1,3] d) => (float[6,3] r, float[4,3] p) {
        joined = Concat<axis=0>(d, c, a, b, a, d, b, a)
        sizes = Constant<value_ints=[4, 2, 6]>()
        p, unused, r = Split(joined, sizes)
    }""")
    assert [read.tensor for read in data_tasks(proven(source).model)["joined"].reads] == list("dcabadba")


def test_each_of_a_kernels_results_reaches_its_own_reader(proven):
    source = onnx_model(
        """g (float[2,6] x, float[2,3] z) => (int64[2,3] next, float[2,3] y) {
            scores, beams = TopK(x, three)
            y = Add(scores, z)
            next = Add(beams, three)
        }""",
        three=[3],
    )
    tasks = data_tasks(proven(source).model)
    assert [tasks[name].reads[0] for name in ("y", "next")] == list(tasks["scores"].writes)


@pytest.mark.parametrize(
    ("node", "reads"),
    [("Gemm(x, w)", 2), ("Gemm(x, w, bias)", 3), ('Gemm(x, w, "")', 2), ('Clip(x, "", top)', 2), ("Clip(x, top)", 2)],
)
def test_an_absent_input_shifts_no_other(proven, node, reads):
    source = onnx_model(f"g (float[3,3] x, float[3,3] w, float[3] bias, float top) => (float[3,3] y) {{ y = {node} }}")
    assert len(data_tasks(proven(source).model)["y"].reads) == reads


@pytest.mark.parametrize("offsets", ["", ", offset", ', "", offset'])
def test_an_offset_applies_to_the_operand_whose_place_it_has(proven, offsets):
    source = onnx_model(f"""g (uint8[2,2] x, uint8[2,2] w, uint8 offset) => (int32[2,2] y) {{
        y = MatMulInteger(x, w{offsets})
    }}""")
    inputs = [
        {"x": np.uint8([[1, 2], [3, n]]), "w": np.uint8([[5, 6], [n, 8]]), "offset": np.array(n, np.uint8)}
        for n in (4, 9)
    ]
    assert len(data_tasks(proven(source, inputs=inputs).model)["y"].reads) == 2 + bool(offsets)


@pytest.fixture
def custom_op():
    class Doubled(ops.CustomOp):
        """Each row twice."""

        domain = "npulab"

        def infer(self, x):
            return x.with_shape([2 * x.shape[0], *x.shape[1:]])

        def compute(self, x):
            return np.repeat(x, 2, axis=0)

    yield
    del OPS[Doubled.__name__]


@pytest.mark.usefixtures("custom_op")
@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = npulab.Doubled(x)", lambda x, z: x),
        ("a = Add(x, z) d = npulab.Doubled(a) y = Add(d, d)", lambda x, z: 2 * (x + z)),
    ],
    ids=["alone", "among adds"],
)
def test_a_custom_op_brings_its_own_shape_rule_and_kernel(proven, nodes, expected):
    source = of_x_and_z(nodes, "float[4,3] y")
    proof = proven(source, lambda x, z: {"y": expected(x, z)[[0, 0, 1, 1]]}, **OPTIMISED)
    assert op_types(proof.model).count("Doubled") == 1


def test_an_op_with_no_kernel_is_a_clear_error():
    with pytest.raises(npulab.InputError, match="Frobnicate"):
        unoptimised(of_x_and_z("y = Frobnicate(x)"))


@pytest.mark.parametrize(
    "second",
    [
        lambda z, a: ops.Add(z, z, name="b", after=[a]),
        lambda z, a: ops.Add(z, z, name="b", after=[ops.NoOp(after=[a])]),
        lambda z, a: ops.Add(gate := ops.Identity(z, after=[a]), gate, name="b"),
        lambda z, a: ops.Mul(z, ops.Constant([2], "f32").after(a), name="b"),
    ],
    ids=["direct", "through a no-op", "through a view", "into a constant"],
)
def test_a_control_edge_orders_independent_kernels_and_adds_none(proven, second):
    x, z = ops.Input("x", (2, 3)), ops.Input("z", (2, 3))
    a = ops.Add(x, x, name="a")
    model = proven(ops.graph([x, z], [a, second(z, a)]), lambda x, z: {"a": 2 * x, "b": 2 * z}).model
    assert (list(data_tasks(model)), model.program.edges) == (["a", "b"], (("a", "b"),))


def test_layouts_round_trip_around_an_lstm_between_reshapes(proven):
    """Only the builder makes a TransData, so convolutions on both sides ask for theirs."""
    source = onnx_model(
        """g (float[4,16,2,3] x) => (float[4,16,2,3] y) {
            a = Conv(x, filters)
            sequence = Reshape(a, steps)
            states = LSTM<hidden_size=24>(sequence, w, r)
            image = Reshape(states, images)
            y = Conv(image, filters)
        }""",
        steps=[4, 4, 24],
        images=[4, 16, 2, 3],
        filters=floats(16, 16, 1, 1) / 4,
        w=floats(1, 96, 24) / 4,
        r=floats(1, 96, 24) / 4,
    )
    convolution = ["TransData", "Conv", "TransData"]
    assert op_types(proven(source, **OPTIMISED).model) == [*convolution, "LSTM", *convolution]


@pytest.mark.parametrize(
    ("nodes", "outputs", "fused"),
    [
        ("a = Abs(x) b = Relu(a) c = Exp(b) y = Add(c, z)", "y", 1),
        ("a = Abs(x) b = Relu(a) c = Exp(a) y = Add(b, c)", "y", 1),
        ("a = Abs(x) b = Exp(a) c = Relu(b) y = Add(c, z)", "yb", 2),
        ("a = Abs(x) b = Exp(a) c = Softmax(b) d = Relu(c) y = Add(d, b)", "y", 3),
    ],
    ids=["chain", "fork", "returned intermediate", "shared intermediate"],
)
def test_fusion_changes_no_value_and_keeps_what_others_read(proven, nodes, outputs, fused):
    source = of_x_and_z(nodes, ", ".join(f"float[2,3] {name}" for name in outputs))
    counts = [len(data_tasks(proven(source, **options).model)) for options in ({}, OPTIMISED)]
    assert counts == [len(source.graph.node), fused]


@pytest.mark.parametrize(
    "nodes",
    [
        "r = ReduceSum(x, rows) a = Abs(r) y = Exp(a)",
        "a = Abs(x) e = Exp(a) y = ReduceSum(e, columns)",
        "e = Exp(x) r = ReduceMax<keepdims=0>(e, columns) a = Neg(e) y = Add(a, r)",
        "a = Abs(x) r = ReduceSum(a, rows) s = ReduceSum(a, columns) d = Sub(r, s) y = Relu(d)",
        "a = Abs(x) r = ReduceMax<keepdims=0>(a, rows) y = ReduceSum(r, rows)",
    ],
    ids=["before", "after", "beside", "along both axes", "two in a row"],
)
def test_fusion_respects_the_axes_of_reductions(proven, nodes):
    """The input is square, so that a wrong axis would still fit."""
    source = onnx_model(f"g (float[4,4] x) => (float[] y) {{ {nodes} }}", rows=[0], columns=[1])
    kernels = op_types(proven(source, **OPTIMISED).model)
    assert sum("Reduce" in op for op in kernels) == nodes.count("Reduce")


@pytest.mark.parametrize("options", [{}, OPTIMISED])
def test_a_node_that_is_fused_already_is_one_launch_with_its_bodys_shape(proven, options):
    source = onnx_model(
        """g (float[2,1] x, float[3] z) => (float[] y) {
            y = npulab.Fuse<body=inner(float[] a, float[] b) => (float[] c) { s = Add(a, b) c = Mul(s, scale) }>(x, z)
        }""",
        scale=np.float32([2, 3, 4]),
    )
    proof = proven(source, lambda x, z: {"y": (x + z) * np.float32([2, 3, 4])}, **options)
    assert ran(proof.runs[0], "kernel") == ["y"]


@pytest.mark.parametrize("options", [{}, OPTIMISED])
def test_the_overflow_flag_tells_of_the_kernels_between_its_clear_and_its_read(proven, options):
    source = onnx_model("""g (float[2] x, float[2] z) => (float[2] early, float[2] y, bool raised, float[2] late) {
        early = Exp(z)
        = npulab.ClearOverflow()
        y = Exp(x)
        raised = npulab.ReadOverflow()
        late = Mul(early, z)
    }""")

    def reference(x, z):
        with np.errstate(over="ignore"):
            return {"early": np.exp(z), "y": np.exp(x), "raised": max(x) > 89, "late": np.exp(z) * z}

    inputs = [{"x": np.float32([0, x]), "z": np.float32([0, z])} for x, z in [(100, 1), (1, 100), (1, 1)]]
    proof = proven(source, reference, inputs=inputs, **options)
    assert op_types(proof.model) == ["Exp", "ClearOverflow", "Exp", "ReadOverflow", "Mul"]


@pytest.mark.parametrize("options", [{}, OPTIMISED])
def test_a_prefetch_runs_in_its_place_though_it_gives_nothing(proven, options):
    x = ops.Input("x", (2, 3))
    a = ops.Neg(x, name="a")
    y = ops.Abs(a, name="y", after=[ops.Prefetch(a, name="fetch")])
    proof = proven(ops.graph([x], [y]), lambda x: {"y": abs(x)}, **options)
    assert ran(proof.runs[0], "kernel") == ["a", "fetch", "y"]
    assert data_tasks(proof.model)["fetch"].writes == ()


def test_a_deterministic_scatter_takes_one_core_and_longer(proven):
    source = onnx_model(
        """g (float[64,512] x, float[64,512] z) => (float[64,512] y) {
            free = ScatterND<reduction="add">(x, rows, z)
            y = ScatterND<reduction="add">(free, rows, z)
        }""",
        rows=np.arange(64).reshape(64, 1),
    )
    proof = proven(source, directives={"kernels": {"deterministic": ["y"]}})
    free, held = (task for task in proof.runs[0].tasks.to_pylist() if task["kind"] == "kernel")
    assert [task.work.deterministic for task in proof.model.tasks() if isinstance(task, Kernel)] == [False, True]
    assert held["cores"] == 1 < free["cores"]
    assert held["solo_ns"] > free["solo_ns"]


@pytest.mark.parametrize("streams", ["auto", "engine"])
@pytest.mark.parametrize("blocking", [[], ["Tanh"]])
def test_no_kernel_runs_beside_a_blocking_one(proven, blocking):
    source = onnx_model("g (float[128,128] x) => (float[128,128] a, float[128,128] b) { a = MatMul(x, x) b = Tanh(x) }")
    proof = proven(source, directives={"kernels": {"blocking": blocking}, "streams": {"labels": {"b": "side"}}})
    assert data_tasks(proof.model)["b"].work.blocking == bool(blocking)
    a, b = spans(npulab.run(proof.model), "a", "b")
    assert (a.stop <= b.start or b.stop <= a.start) == bool(blocking)


def test_image_preprocessing_is_the_first_kernel(proven):
    source = onnx_model("""g (uint8[1,4,4,3] image) => (float[1,3,2,2] y) {
        x = npulab.Preprocess<crop=[1,2,2,2], swap=1, mean=[1.0,2.0,3.0]>(image)  y = Relu(x)
    }""")

    def reference(image):
        return {"y": (image[:, 1:3, 2:, ::-1] - np.float32([1, 2, 3])).transpose(0, 3, 1, 2).clip(0)}

    images = np.random.default_rng(0).integers(256, size=(2, 1, 4, 4, 3), dtype=np.uint8)
    proof = proven(source, reference, inputs=[{"image": image} for image in images])
    assert ran(proof.runs[0], "kernel") == ["x", "y"]
