"""Published models in narrow floats, against ONNX Runtime in float32. `pytest -s` shows the figures."""

import numpy as np
import onnx
import pytest

import npulab
from npulab import accuracy
from npulab.compiler.frontend.locate import locate
from tests.support.onnx_models import floats, runtime_outputs

pytestmark = pytest.mark.slow

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def sentence(tokens):
    position = np.arange(128)[None]
    return {
        "input_ids": np.random.default_rng(0).integers(30522, size=(1, 128)) * (position < tokens),
        "attention_mask": (position < tokens).astype(np.int64),
        "token_type_ids": np.zeros((1, 128), np.int64),
    }


def cosine(a, b):
    a, b = a.ravel().astype(np.float64), b.ravel().astype(np.float64)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def kernels(run):
    return run.tasks["kind"].to_pylist().count("kernel")


@pytest.mark.parametrize("tokens", [128, 100, 7])
@pytest.mark.parametrize("mode", ["mixed", "fp16", "bf16"])
def test_minilm_keeps_its_direction_however_much_is_padding(mode, tokens):
    inputs = sentence(tokens)
    run = npulab.run(MINILM, inputs, precision=mode)
    similarity = cosine(run.outputs["last_hidden_state"], runtime_outputs(locate(MINILM), inputs)["last_hidden_state"])
    print(f"MiniLM, {mode}, {tokens} tokens: cosine {similarity:.7f}, {kernels(run)} kernels")
    assert similarity >= 0.999
    assert kernels(run) <= 100


def test_accuracy_mends_a_layer_of_minilm_that_was_scaled_until_it_overflows():
    model = onnx.load(locate(MINILM))
    (product,) = (node for node in model.graph.node if node.name == "/encoder/layer.3/output/dense/MatMul")
    (weight,) = (each for each in model.graph.initializer if each.name == product.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 10_000, weight.name))
    inputs = sentence(100)
    found = accuracy(model, inputs)
    print(found)
    assert product.name in found.culprit.nodes
    assert all(name.startswith("/encoder/layer.3/output/") for name in found.keep_dtype)
    mended = npulab.run(model, inputs, precision="fp16", keep_dtype=found.keep_dtype).outputs["last_hidden_state"]
    assert cosine(mended, runtime_outputs(model, inputs)["last_hidden_state"]) >= 0.999


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_resnet_50_in_fp16_keeps_its_class_with_few_kernels_and_conversions(tmp_path, dynamo):
    import torch
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    inputs, path = {"pixels": floats(1, 3, 224, 224)}, tmp_path / "resnet50.onnx"
    example = (torch.from_numpy(inputs["pixels"]),)
    torch.onnx.export(network, example, path, input_names=["pixels"], dynamo=dynamo, verbose=False)
    model = npulab.compile(path, precision="fp16")
    run = npulab.run(model, inputs)
    (found,), (expected,) = run.outputs.values(), runtime_outputs(path, inputs).values()
    error = np.abs(found - expected).max() / np.abs(expected).max()
    print(f"ResNet-50, fp16: off by {error:.1e}, {kernels(run)} kernels, {len(model.conversions)} conversions")
    assert found.argmax() == expected.argmax()
    assert error <= 0.01
    assert kernels(run) <= 80
    assert len(model.conversions) <= 4
