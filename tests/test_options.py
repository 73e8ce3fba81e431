"""An option means the same in every function that takes it."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model

MODEL = onnx_model("g (float[n,8] x) => (float[n,8] y) { h = MatMul(x, w)  y = Softmax(h) }", w=floats(8, 8))
X = {"x": floats(4, 8)}
KEEPING = {"input_shapes": "x:4,8", "precision": "fp16", "keep_dtype": "OpType::Softmax"}


def inputs_by_op(run):
    return {row["op"]: row["input_types"][0][:3] for row in run.tasks.to_pylist() if row["kind"] == "kernel"}


@pytest.mark.parametrize("simulate", [npulab.run, npulab.train])
def test_an_op_type_is_kept_wide(simulate):
    assert inputs_by_op(simulate(MODEL, **KEEPING))["Softmax"] == "f32"
    assert inputs_by_op(simulate(MODEL, **KEEPING | {"keep_dtype": None}))["Softmax"] == "f16"


def test_a_compiled_model_takes_the_options_that_it_was_compiled_with():
    assert inputs_by_op(npulab.run(npulab.compile(MODEL, **KEEPING), **KEEPING))["Softmax"] == "f32"


def test_a_name_with_brackets_keeps_no_other_node_from_fusing():
    chain = '["a[0]"] a = Relu(x)  b = Neg(a)  ["a0"] c = Relu(b)  y = Neg(c)'
    run = npulab.run(onnx_model(f"g (float[64] x) => (float[64] y) {{ {chain} }}"), precision="fp16", keep_dtype="a[0]")
    assert ["a0", "b", "y"] in [sorted(nodes or ()) for nodes in run.tasks["nodes"].to_pylist()]


def test_none_is_an_options_default():
    unset = dict.fromkeys(["dynamic_batch_size", "device", "precision", "memory_limit", "outputs", "directives"])
    assert npulab.run(MODEL, X, **unset).tasks == npulab.run(MODEL, X).tasks


def test_a_finished_run_takes_no_compile_options():
    with pytest.raises(npulab.InputError, match="compile options do not apply"):
        npulab.check(npulab.run(MODEL, X), precision="fp16")


def test_each_gear_has_its_own_dumps(cli, tmp_path):
    onnx.save(MODEL, "m.onnx")
    assert cli("compile", "m.onnx", "-o", "m.npum", "--dynamic-batch-size", "2,3,5", "--dump", "dumps").status == 0
    imported = [file.read_text() for file in sorted(tmp_path.glob("dumps/*-import.txt"))]
    assert [f"f32[{rows},8]" in text for rows, text in zip((2, 3, 5), imported, strict=True)] == [True] * 3


def test_a_timing_only_run_knows_no_more_after_a_full_one():
    branches = "then_branch = t () => (float[4] a) { a = Relu(x) }, else_branch = e () => (float[4] b) { b = Neg(x) }"
    test = "s = ReduceSum<keepdims=0>(w)  t = ReduceSum<keepdims=0>(x)  c = Greater(s, t)"
    text = f"g (float[4] x) => (float[4] y) {{ {test}  y = If(c) <{branches}> }}"
    model, inputs = npulab.compile(onnx_model(text, w=floats(300, 300))), {"x": np.ones(4, np.float32)}
    npulab.run(model, inputs)
    with pytest.raises(npulab.InputError, match="needs the value of 'c'"):
        npulab.run(model, inputs, timing_only=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: npulab.run(MODEL, X, steps="3"), "steps must be a whole number, got '3'"),
        (lambda: npulab.run(MODEL, X, timing_only="false"), "timing_only must be True or False"),
        (lambda: npulab.run(MODEL, X, jitter=0.1), "jitter must be a whole number"),
        (lambda: npulab.train(MODEL, lr="0.1"), "lr must be a number"),
        (lambda: npulab.compile(MODEL, fallback="no"), "fallback must be True or False"),
        (lambda: npulab.compile(MODEL, outputs=3), "names are a list"),
        (lambda: npulab.compile(MODEL, input_shapes="4,8"), "name and a colon first"),
        (lambda: npulab.compile("https://huggingface.co/a/b/blob/main/c/m.onnx"), "write hf://a/b/c/m.onnx"),
        (lambda: npulab.Runtime(2), "a device is a name"),
        (lambda: npulab.Runtime().variables(4), "no rank 4"),
        (lambda: npulab.diff("a", "b", max_step="2"), "--max-step: cannot read '2'"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(call, message):
    with pytest.raises(npulab.InputError, match=message):
        call()


def test_numpys_numbers_serve_as_pythons():
    assert len(npulab.run(MODEL, X, steps=np.int64(2), timing_only=np.True_).summary["step_ns"]) == 2


def test_a_misspelt_option_gets_a_hint():
    with pytest.raises(TypeError, match="did you mean 'input_shapes'"):
        npulab.compile(MODEL, input_shape="x:4,8")


def test_a_result_is_true_only_if_it_passes():
    small, large = (npulab.run(MODEL, input_shapes={"x": (rows, 8)}) for rows in (4, 4096))
    assert [bool(npulab.diff(small, new, max_memory="0")) for new in (small, large)] == [True, False]
    assert [bool(npulab.estimate(MODEL, input_shapes={"x": (rows, 8)})) for rows in (4, 1 << 32)] == [True, False]
    assert not replace(npulab.check(small), violations=("a race",))
