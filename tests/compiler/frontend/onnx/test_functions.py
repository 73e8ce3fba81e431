"""A model's own functions."""

import onnx
import pytest

import npulab
from tests.support.onnx_models import assert_close, floats, runtime_outputs

INPUTS = {"x": floats(2, 3)}
LEAKY = "leaky<slope: float = 0.5>(a) => (b) { n = Neg(a)  b = LeakyRelu<alpha: float = @slope>(n) }"
CAPPED = "capped(a, cap) => (b) { b = Clip(a, , cap) }"
BOTH = "both(a) => (low, high) { low = Floor(a)  high = Exp(low) }"
CHOOSE = """choose(a) => (b) {
    yes = Constant<value = bool {1}>()
    b = If(yes) <then_branch = t() => (r) { r = local.leaky(a) }, else_branch = e() => (r) { r = Abs(a) }>
}"""
HIDING = """hiding(a, step) => (b) {
    trips = Constant<value_int = 2>()
    b = Loop(trips, "", a) <body = trip(int64 i, bool on, float[2,3] a) => (bool still, float[2,3] next) {
        still = Identity(on)  next = Add(a, step)
    }>
}"""


def model_of(nodes, *functions, function_opset=18):
    header = f'<domain: "local", opset_import: ["": {function_opset}, "local": 1]>'
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        g(float[2,3] x) => (float[2,3] y) {{ {nodes} }}
        {" ".join(f"{header} {function}" for function in functions)}"""
    )


MODELS = {
    "a given attribute": model_of("y = local.leaky<slope=0.25>(x)", LEAKY),
    "a default attribute": model_of("y = local.leaky(x)", LEAKY),
    "an attribute passed on unset": model_of(
        "y = local.outer(x)", "outer<s>(a) => (b) { b = local.leaky<slope: float = @s>(a) }", LEAKY
    ),
    "names that clash": model_of("n = local.leaky(x)  a = local.leaky<slope=3.0>(n)  y = Add(a, n)", LEAKY),
    "an input left out": model_of("y = local.capped(x)", CAPPED),
    "an output left out": model_of('"", y = local.both(x)', BOTH),
    "a call in a branch": model_of("y = local.choose(x)", CHOOSE, LEAKY),
    "an input that a loop hides": model_of("y = local.hiding(x, x)", HIDING),
    "another opset with the same ops": model_of("y = local.leaky(x)", LEAKY, function_opset=17),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_call_gives_what_onnx_runtime_gives(model):
    assert_close(npulab.run(model, INPUTS, fallback=False).outputs, runtime_outputs(model, INPUTS))


def test_the_kernels_of_a_function_are_named_after_its_call():
    run = npulab.run(model_of('["block"] y = local.leaky(x)', LEAKY), disable_passes="all")
    assert [task["name"] for task in run.tasks.to_pylist() if task["kind"] == "kernel"] == ["block/n", "block/b"]


def test_the_model_that_was_passed_in_is_left_as_it_was():
    model = model_of("y = local.leaky(x)", LEAKY)
    npulab.compile(model)
    assert model == model_of("y = local.leaky(x)", LEAKY)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (model_of("y = local.f(x)", "f(a) => (b) { b = local.f(a) }"), "'f' calls itself"),
        (model_of("y = local.leaky(x, x)", LEAKY), "node 'y' has more inputs or outputs than the function 'leaky'"),
        (model_of("y = local.f(x)", "f(a) => (b) { b = Softmax(a) }", function_opset=11), "Softmax of opset 11"),
        (model_of("y = local.f(x)", "f(a) => (b) { b = Riddle(a) }"), r"Riddle: 1 node\(s\), first 'y/b'"),
    ],
    ids=["recursion", "too many inputs", "an op that changed", "an unknown op"],
)
def test_a_call_that_cannot_be_expanded_is_refused(model, reason):
    with pytest.raises(npulab.InputError, match=reason):
        npulab.compile(model)
