"""Kinds of graph that must work from end to end: built, saved, reloaded, and run twice on different inputs."""

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Op
from npulab.compiler.graph.op import OPS
from npulab.simulator.tasks import Role
from tests.support.builds import STREAM_POLICIES, data_tasks, events, lanes, unoptimised
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs

PAIR = "x = Input(type=f32[2,3])\nz = Input(type=f32[2,3])\n"


def graph(text):
    return npulab.parse_graph(PAIR + "\n".join(map(str.strip, text.splitlines())))


@pytest.fixture(params=STREAM_POLICIES)
def proven(request, tmp_path):
    """Gives the reloaded model once its outputs have matched `reference`, or ONNX Runtime if there is none."""

    def prove(source, reference=None):
        unoptimised(source, streams=request.param).save(tmp_path / "model.npum")
        model, runtime = npulab.compile(tmp_path / "model.npum"), npulab.Runtime()
        with runtime.load(model) as loaded:
            for seed in (0, 100):
                ports = enumerate(model.inputs, seed)
                inputs = {port.name: floats(*port.operand.type.shape, seed=own) for own, port in ports}
                run = npulab.run(loaded, inputs, jitter=seed)
                assert_close(run.outputs, reference(**inputs) if reference else runtime_outputs(source, inputs))
                assert run.summary["violations"] == []
        assert not any(runtime.chips[0].pools.used.values())
        return model

    return prove


def test_one_add_is_one_kernel_on_one_stream(proven):
    model = proven(graph("y = Add(x, z)\nreturn y"), lambda x, z: {"y": x + z})
    assert (lanes(model), events(model), model.memory["activations"]) == ([["y"]], [], 0)


def test_a_tensor_that_is_read_twice_lives_until_its_last_reader(proven):
    text = """a = Add(x, x)
              b = Add(a, z)
              c = Add(b, b)
              d = Add(c, x)
              e = Add(d, b)
              y = Add(e, a)
              return y"""
    model = proven(graph(text), lambda x, z: {"y": 9 * x + 3 * z})
    assert len(data_tasks(model)) == 6


def test_many_inputs_and_outputs_follow_port_order(proven):
    source = onnx_model("""g (float[1,3] a, float[2,3] b, float[3,3] c, float[1,3] d) => (float[6,3] r, float[4,3] p) {
        joined = Concat<axis=0>(d, c, a, b, a, d, b, a)
        sizes = Constant<value_ints=[4, 2, 6]>()
        p, unused, r = Split(joined, sizes)
    }""")
    assert [read.tensor for read in data_tasks(proven(source))["joined"].reads] == list("dcabadba")


@pytest.mark.parametrize(
    ("node", "reads"),
    [("Gemm(x, w)", 2), ("Gemm(x, w, bias)", 3), ('Gemm(x, w, "")', 2), ('Clip(x, "", top)', 2), ("Clip(x, top)", 2)],
)
def test_an_absent_input_shifts_no_other(proven, node, reads):
    source = onnx_model(f"g (float[3,3] x, float[3,3] w, float[3] bias, float top) => (float[3,3] y) {{ y = {node} }}")
    assert len(data_tasks(proven(source))["y"].reads) == reads


@pytest.fixture
def custom_op():
    class Doubled(Op):
        """Each row twice."""

        def infer(self, x):
            return x.with_shape([2 * x.shape[0], *x.shape[1:]])

        def compute(self, x):
            return np.repeat(x, 2, axis=0)

    yield
    del OPS[Doubled.__name__]


@pytest.mark.usefixtures("custom_op")
def test_a_custom_op_brings_its_own_shape_rule_and_kernel(proven):
    text = "a = Add(x, z)\nd = Doubled(a)\ny = Add(d, d)\nreturn y"
    model = proven(graph(text), lambda x, z: {"y": 2 * (x + z)[[0, 0, 1, 1]]})
    assert data_tasks(model)["d"].op == "Doubled"


def test_an_op_with_no_kernel_is_a_clear_error():
    with pytest.raises(npulab.InputError, match="Frobnicate"):
        unoptimised(onnx_model("g (float[2] x) => (float[2] y) { y = Frobnicate(x) }"))


@pytest.mark.parametrize(
    "second",
    [
        "b = Add(z, z, after=a)",
        "gate = Identity(z, after=a)\nb = Add(gate, gate)",
        "two = Constant(weight=f32[1](2), after=a)\nb = Mul(z, two)",
    ],
    ids=["direct", "through a no-op", "into a constant"],
)
def test_a_control_edge_orders_independent_kernels_and_adds_none(proven, second):
    model = proven(graph(f"a = Add(x, x)\n{second}\nreturn a, b"), lambda x, z: {"a": 2 * x, "b": 2 * z})
    assert list(data_tasks(model)) == ["a", "b"]
    assert model.program.edges == (("a", "b"),)


@pytest.mark.parametrize(
    ("text", "reference"),
    [
        ("return x", lambda x, z: {"x": x}),
        ("again = Identity(x)\nreturn x, again", lambda x, z: {"x": x, "again": x}),
        ("return z, x", lambda x, z: {"z": z, "x": x}),
    ],
    ids=["once", "twice", "inputs only"],
)
def test_an_input_that_goes_straight_out_is_copied_there(proven, text, reference):
    model = proven(graph(text), reference)
    assert [task.kind for task in data_tasks(model).values()] == ["copy"] * len(model.outputs)


@pytest.mark.parametrize(
    ("second", "shape"), [("Identity(y)", (2, 3)), ("Unsqueeze(y, axes=(0,))", (1, 2, 3))], ids=["same", "reshaped"]
)
def test_one_result_on_two_outputs_is_written_in_place_once_and_copied_once(proven, second, shape):
    text = f"y = Add(x, z)\nagain = {second}\nreturn y, again"
    model = proven(graph(text), lambda x, z: {"y": x + z, "again": (x + z).reshape(shape)})
    add, copy = data_tasks(model).values()
    assert (add.kind, copy.kind) == ("kernel", "copy")
    assert model.program.regions[add.writes[0].region].role is Role.OUTPUTS


def test_a_result_that_is_read_on_two_streams_is_freed_only_after_both_readers(proven):
    text = """a = Add(x, z)
              side = Cast(a, to=f64)
              b = Slice(a, starts=(-1,), ends=(-9,), steps=(-1,))
              c = Slice(b, starts=(-1,), ends=(-9,), steps=(-1,))
              d = Slice(c, starts=(-1,), ends=(-9,), steps=(-1,))
              y = Slice(d, starts=(-1,), ends=(-9,), steps=(-1,))
              return y, side"""
    model = proven(graph(text), lambda x, z: {"y": x + z, "side": (x + z).astype(np.float64)})
    shared, *later = (data_tasks(model)[name].writes[0].offset for name in "abcd")
    assert (shared in later) == (model.counts["streams"] == 1)
