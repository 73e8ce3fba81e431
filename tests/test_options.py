"""An option means the same in every function that takes it."""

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
