"""Which conversions are left for run time, on worked examples."""

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Op
from npulab.compiler.graph.registry import OPS
from npulab.simulator.program.tensors import Layout
from tests.support.cnns import inputs_of, kernels, layouts_of, network
from tests.support.onnx_models import LIGHT_NETWORKS, assert_close, runtime_outputs

X = {"x": (2, 3, 6, 6)}
WEIGHTS = {"w": (20, 3, 1, 1), "v": (20, 20, 1, 1), "w16": (16, 3, 1, 1), "w32": (32, 3, 1, 1)}


def compiled(body, inputs=X, outputs="y", precision="keep", **weights):
    """Unfused, so that each node is a kernel. It must give ONNX Runtime's values."""
    source = network(body, inputs, outputs, **WEIGHTS | weights)
    model, given = npulab.compile(source, precision=precision, disable_passes="fusion"), inputs_of(source)
    tolerance = 1e-5 if precision == "keep" else 2e-2
    assert_close(npulab.run(model, given).outputs, runtime_outputs(source, given), tolerance)
    return model


def ops(model):
    return " ".join(task.op for task in kernels(model))


def transdatas(model):
    return sum(conversion.op == "TransData" for conversion in model.conversions)


def test_two_convolutions_in_float16_keep_four_conversions_with_the_casts_on_the_plain_side():
    model = compiled("a = Conv(x, w); b = Relu(a); y = Conv(b, v)", precision="fp16")
    assert [(task.op, layouts_of(task)) for task in kernels(model)] == [
        ("Cast", "ND -> ND"),
        ("TransData", "ND -> NC1HWC0"),
        ("Conv", "NC1HWC0 FRACTAL_Z -> NC1HWC0"),
        ("Relu", "NC1HWC0 -> NC1HWC0"),
        ("Conv", "NC1HWC0 FRACTAL_Z -> NC1HWC0"),
        ("TransData", "NC1HWC0 -> ND"),
        ("Cast", "ND -> ND"),
    ]
    assert [conversion.op for conversion in model.conversions] == ["Cast", "TransData", "TransData", "Cast"]


def test_a_kernels_work_has_the_physical_shapes():
    (work,) = (task.work for task in kernels(compiled("y = Conv(x, w)")) if task.op == "Conv")
    assert [type.shape for type in (*work.inputs, *work.outputs)] == [
        (2, 1, 6, 6, 16),
        (1, 2, 16, 16),
        (2, 2, 6, 6, 16),
    ]


def test_an_op_that_takes_any_layout_follows_its_producer():
    assert ops(compiled("a = Tanh(x); b = Conv(a, w); y = Relu(b)")) == "Tanh TransData Conv Relu TransData"


def test_an_op_leaves_its_producers_layout_where_that_saves_a_conversion():
    model = compiled("a = Conv(x, w); b = Relu(a); c = Tanh(a); d = Neg(a)", outputs="b, c, d")
    assert {layouts_of(task) for task in kernels(model) if task.op in ("Relu", "Tanh", "Neg")} == {"ND -> ND"}
    assert transdatas(model) == 2


def ints(*values):
    return np.int64(values)


@pytest.mark.parametrize(
    ("middle", "weights", "extra"),
    [
        ("b = Add(a, k)", {"k": (1,)}, 0),
        ("b = Add(a, k)", {"k": (20, 1, 1)}, 0),
        ("b = Add(a, k)", {"k": (1, 20, 6, 1)}, 0),
        ("b = Add(a, k)", {"k": (6, 6)}, 0),
        ("b = Add(a, k)", {"k": (20, 6, 6)}, 2),
        ("g = GlobalAveragePool(a); h = Conv(g, v); s = Sigmoid(h); b = Mul(a, s)", {}, 0),
        ("g = ReduceMax(a, k); b = Sub(a, g)", {"k": ints(2, 3)}, 0),
        ("g = ReduceMax(a, k); b = Sub(a, g)", {"k": ints(1)}, 1),
        ("g = ReduceMean(a, k); b = Sub(a, g)", {"k": ints(1)}, 0),
        ("b = Softmax<axis=1>(a)", {}, 2),
        ("b = MaxPool<kernel_shape=[2,2]>(a)", {}, 0),
        ("b = BatchNormalization(a, k, k, k, one)", {"k": (20,), "one": np.ones(20, np.float32)}, 0),
        ("b = InstanceNormalization(a, k, k)", {"k": (20,)}, 0),
        ("b = Concat<axis=2>(a, a)", {}, 0),
        ("b = Pad(a, k)", {"k": ints(0, 0, 1, 1, 0, 0, 1, 1)}, 0),
        ("b = Pad(a, k)", {"k": ints(0, 1, 0, 0, 0, -1, 0, 0)}, 2),
        ("b = Tile(a, k)", {"k": ints(1, 1, 2, 2)}, 0),
        ("p, q = Split<axis=1>(a, k); b = Concat<axis=1>(p, q)", {"k": ints(16, 4)}, 0),
        ("p, q = Split<axis=1>(a, k); b = Concat<axis=1>(q, p)", {"k": ints(16, 4)}, 2),
        ("p, q = Split<axis=1>(a, k); b = Concat<axis=1>(p, q)", {"k": ints(10, 10)}, 2),
    ],
)
def test_an_op_between_convolutions_needs_conversions_only_if_blocks_would_mislead_it(middle, weights, extra):
    assert transdatas(compiled(f"a = Conv(x, w); {middle}; y = Conv(b, v)", **weights)) == 2 + extra


def test_one_conversion_serves_every_reader():
    assert transdatas(compiled("a = Conv(x, w16); b = Conv(x, w32); y = Concat<axis=1>(a, b)")) == 2


@pytest.mark.parametrize(("filters", "expected"), [("w32", "GlobalAveragePool"), ("w", "GlobalAveragePool TransData")])
def test_flattening_one_pixel_of_whole_blocks_needs_no_conversion(filters, expected):
    model = compiled(f"a = Conv(x, {filters}); b = GlobalAveragePool(a); y = Flatten(b)")
    assert ops(model) == f"TransData Conv {expected}"


@pytest.mark.parametrize(
    ("call", "filters", "layout"),
    [
        ("Conv<group=20>", (20, 1, 3, 3), "C1HWNCoC0"),
        ("ConvTranspose<group=20>", (20, 1, 3, 3), "C1HWNCoC0"),
        ("Conv<group=20>", (40, 1, 3, 3), "FRACTAL_Z"),
        ("Conv<group=4>", (8, 5, 3, 3), "FRACTAL_Z"),
        ("ConvTranspose", (20, 1, 3, 3), "FRACTAL_Z"),
    ],
)
def test_only_depthwise_filters_have_a_layout_of_their_own(call, filters, layout):
    model = compiled(f"y = {call}(x, k)", {"x": (1, 20, 5, 5)}, k=filters)
    assert layouts_of(kernels(model)[1]) == f"NC1HWC0 {layout} -> NC1HWC0"


def test_a_convolution_in_one_dimension_stays_plain():
    assert ops(compiled("y = Conv(x, k)", {"x": (1, 3, 9)}, k=(4, 3, 2))) == "Conv"


def test_a_convolution_on_the_cpu_engine_stays_plain():
    graph = npulab.parse_graph(
        "x = Input(type=f64[1,3,4,4])\nw = Constant(weight=f64[2,3,1,1](1))\ny = Conv(x, w)\nreturn y"
    )
    assert ops(npulab.compile(graph)) == "Conv"


@pytest.mark.parametrize(("precision", "layout"), [("keep", "ND"), ("fp16", "FRACTAL_NZ"), ("bf16", "FRACTAL_NZ")])
def test_a_matrix_products_weights_are_blocked_for_free_in_16_bits(precision, layout):
    model = compiled("y = MatMul(x, k)", {"x": (2, 5, 40)}, precision=precision, k=(40, 24))
    assert [layouts_of(task) for task in kernels(model) if task.op == "MatMul"] == [f"ND {layout} -> ND"]
    assert transdatas(model) == 0


def test_a_weight_that_another_op_reads_plain_is_not_stored_twice_for_a_matrix_product():
    graph = npulab.parse_graph("""
        x = Input(type=f16[32,32])
        w = Constant(weight=f16[32,32](1))
        y = MatMul(x, w)
        z = Concat(x, w, axis=0)
        return y, z
    """)
    assert [operand.type.layout for operand in npulab.compile(graph).program.preloaded] == ["ND"]


def test_a_channels_last_models_transposes_become_its_conversions():
    body = "a = Transpose<perm=[0,3,1,2]>(x); b = Conv(a, w); c = Relu(b); y = Transpose<perm=[0,2,3,1]>(c)"
    model = compiled(body, {"x": (2, 5, 6, 3)})
    assert [(task.op, task.name) for task in kernels(model)][::3] == [("TransData", "a"), ("TransData", "y")]
    assert ops(model) == "TransData Conv Relu TransData"


def test_filters_that_are_an_input_in_hwcn_order_take_one_conversion():
    model = compiled("k = Transpose<perm=[3,2,0,1]>(f); y = Conv(x, k)", X | {"f": (2, 3, 3, 5)})
    assert sorted(ops(model).split()) == ["Conv", "TransData", "TransData", "TransData"]


def test_a_transpose_beside_no_blocked_tensor_stays():
    assert ops(compiled("y = Transpose<perm=[0,2,3,1]>(x)")) == "Transpose"


def test_an_image_that_also_serves_as_filters_goes_through_nd():
    model = compiled("a = Conv(x, w); y = Conv(a, a)")
    assert [layouts_of(task) for task in kernels(model)][2:4] == ["NC1HWC0 -> ND", "ND -> FRACTAL_Z"]


def test_a_conversion_names_the_node_that_needs_it_and_its_cost():
    model = compiled(
        "a = Conv(x, w); b = Relu(a); c = Tanh(a); d = Softmax(b); e = Softmax(c); y = Conv(d, v)", outputs="y, e"
    )
    assert [conversion.why for conversion in model.conversions] == [
        "'a' (Conv) takes NC1HWC0",
        "'d' (Softmax) takes ND",
        "'y' (Conv) takes NC1HWC0",
        "output 'y' is ND",
    ]
    assert all(conversion.solo_ns > 0 for conversion in model.conversions)


def test_the_pass_can_be_switched_off():
    model = npulab.compile(network("y = Conv(x, w)", X, **WEIGHTS), disable_passes="layouts")
    assert [layouts_of(task) for task in kernels(model)] == ["ND ND -> ND"]


def test_resnet50_in_float16_has_at_most_four_conversions():
    model = npulab.compile(LIGHT_NETWORKS / "light_resnet50.onnx", precision="fp16")
    assert transdatas(model) == 1
    assert len(model.conversions) <= 4


@pytest.fixture
def doubled():
    """Makes a graph that doubles a float16 matrix product by a custom op with the given layouts."""

    def graph_with(*declared):
        class Doubled(Op):
            def infer(self, x):
                return x

            def compute(self, x):
                return 2 * x

            def layouts(self, inputs, outputs):
                return declared

        return npulab.parse_graph("x = Input(type=f16[20,20])\np = MatMul(x, x)\ny = Doubled(p)\nreturn y")

    yield graph_with
    del OPS["Doubled"]


def test_a_matrix_product_writes_the_layout_that_a_custom_op_asks_for(doubled):
    model = npulab.compile(doubled(Layout.FRACTAL_NZ, Layout.ND), disable_passes="fusion")
    assert [layouts_of(task) for task in kernels(model)] == ["ND ND -> FRACTAL_NZ", "FRACTAL_NZ -> ND"]
    x = np.eye(20, k=1, dtype=np.float16)
    np.testing.assert_array_equal(npulab.run(model, {"x": x}).outputs["y"], 2 * np.eye(20, k=2))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (["ND"], r"'y' \(Doubled\) declares 1 layout\(s\) for its 2"),
        (["NC1HWC0", "ND"], r"declares the layout NC1HWC0 for f16\[20,20\]"),
        (["NHWC", "ND"], "declares the layout NHWC"),
    ],
)
def test_a_custom_op_that_declares_impossible_layouts_is_refused(doubled, declared, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.compile(doubled(*declared), disable_passes="fusion")
