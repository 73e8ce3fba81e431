"""A node knows its module, its layer and its phase, and its tasks inherit them."""

import onnx
import pytest

import npulab
from npulab import ops
from npulab.compiler.frontend.onnx.scopes import scope_of_node
from npulab.compiler.graph.scopes import node_scope, parameter_scope
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.program.scope import Phase
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import rows_of


@pytest.mark.parametrize(
    ("name", "module", "layer"),
    [
        ("/encoder/layer.3/attention/self/query/MatMul", "encoder.layer.3.attention.self.query", 3),
        ("/layer1/layer1.0/conv1/Conv", "layer1.0.conv1", 0),
        ("model.layers.12.mlp.experts.5/Gemm", "model.layers.12.mlp.experts.5", 12),
        ("bert/encoder/layer_11/output/dense/MatMul", "bert.encoder.layer_11.output.dense", 11),
        ("model/conv2d_7/Conv2D", "model.conv2d_7", None),
        ("MatMul_42", "", None),
    ],
)
def test_a_nodes_name_gives_its_module_and_layer(name, module, layer):
    assert (node_scope(name).module, node_scope(name).layer) == (module, layer)


@pytest.mark.parametrize(("name", "module"), [("h.2.mlp.weight", "h.2.mlp"), ("block_2/dense/kernel", "block_2.dense")])
def test_a_parameter_belongs_to_its_module(name, module):
    assert (parameter_scope(name).module, parameter_scope(name).layer) == (module, 2)


def test_the_notes_of_pytorchs_exporter_give_the_module_of_a_node_with_a_plain_name():
    node = onnx.helper.make_node("Relu", ["x"], ["y"], "node_relu_3")
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'blocks.1', 'blocks.1.act', 'relu_3']")
    assert (scope_of_node(node).module, scope_of_node(node).layer) == ("blocks.1.act", 1)


def layers():
    text = """g (float[32, 64] x) => (float[32, 64] y) {
        ["/h.0/fc/MatMul"] p = MatMul(x, w0)  ["/h.0/act/Tanh"] a = Tanh(p)
        ["/h.1/fc/MatMul"] q = MatMul(a, w1)  ["/h.1/act/Sin"] y = Sin(q) }"""
    model = onnx_model(text, w0=floats(64, 64), w1=floats(64, 64, seed=1))
    for number, (weight, node) in enumerate(zip(model.graph.initializer, model.graph.node[::2], strict=True)):
        weight.name = node.input[1] = f"h.{number}.fc.weight"
    return model


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_every_kernel_of_a_step_has_a_phase_and_those_of_a_layer_have_its_number(precision):
    run = npulab.train(layers(), ranks=2, timing_only=True, precision=precision, streams="single")
    kernels = rows_of(run, kind="kernel")
    products = [(row["phase"], row["layer"]) for row in kernels if row["op_class"] == "matmul"]
    assert products == [("forward", 0), ("forward", 1), ("backward", 1), ("backward", 1), ("backward", 0)]
    assert sorted(row["module"] for row in kernels if row["op"] == "ApplySGD") == ["h.0.fc", "h.1.fc"]
    phases = [row["phase"] for row in kernels]
    assert phases == sorted(phases, key=["forward", "backward", "optimizer"].index)


MERGEABLE = {
    "a repeated node": "a = Softmax(x); b = Softmax(x); return a, b",
    "a chain": "a = Tanh(x); b = Neg(a); return b",
    "an epilogue": "a = MatMul(x, x); b = Relu(a); return b",
}


@pytest.mark.parametrize("text", MERGEABLE.values(), ids=MERGEABLE)
@pytest.mark.parametrize(("second", "kernels"), [("forward", ["forward"]), ("backward", ["backward", "forward"])])
def test_passes_merge_nodes_only_within_a_phase(text, second, kernels):
    def moved(node, copy):
        return copy.with_origin(node.origin.in_phase(Phase(second))) if node.name == "b" else copy

    run = npulab.run(rebuild(npulab.parse_graph(f"x = Input(type=f32[64,64]); {text}"), moved), timing_only=True)
    assert sorted(row["phase"] for row in rows_of(run, kind="kernel")) == kernels


def scopes_in(run):
    return [(row["module"], row["layer"], row["phase"]) for row in rows_of(run, kind="kernel")]


def test_an_operators_name_gives_its_scope():
    x = ops.Input("x", (2,))
    graph = ops.graph([x], ops.Neg(x, name="h.3/act/neg"))
    assert scopes_in(npulab.run(graph)) == [("h.3.act", 3, "forward")]


def test_a_body_takes_the_scope_of_each_call_that_inlines_it():
    def body(value):
        return ops.Softmax(value, name="act/softmax")

    x = ops.Input("x", (2,))
    graph = ops.graph([x], ops.Call(ops.Call(x, body=body, name="h.0"), body=body, name="h.1"))
    assert scopes_in(npulab.run(graph)) == [("h.0.act", 0, "forward"), ("h.1.act", 1, "forward")]


def test_a_kernel_that_the_host_adds_for_a_node_has_its_scope():
    model = onnx_model("""g (float[4, 3] x) => (float[8, 3] y) {
        both = SequenceConstruct(x, x)  ["/h.2/join/Concat"] y = ConcatFromSequence<axis=0>(both) }""")
    assert scopes_in(npulab.run(model)) == [("h.2.join", 2, "forward")]


def test_the_backward_graph_of_torch_compile_is_of_the_backward_phase():
    torch, runs = pytest.importorskip("torch"), []
    compiled = torch.compile(lambda x: x.sin(), backend="npulab", options={"on_run": runs.append})
    compiled(torch.ones(4, requires_grad=True)).sum().backward()
    assert [{phase for *_, phase in scopes_in(run)} for run in runs] == [{"forward"}, {"backward"}]
