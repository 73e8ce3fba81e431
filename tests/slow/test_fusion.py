"""Kernel counts of real networks. `pytest -s` prints them."""

from collections import Counter

import numpy as np
import pytest

import npulab
from npulab.simulator.program.tasks import Kernel
from tests.support.onnx_models import LIGHT_NETWORKS, assert_close, floats, runtime_outputs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor"),
]
EXPORTERS = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
MINILM_SHAPES = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))


def kernels(label, source, **options):
    def count(**more):
        return Counter(
            task.op for task in npulab.compile(source, **options, **more).tasks() if isinstance(task, Kernel)
        )

    fused = count()
    print(f"\n{label}: {count(disable_passes='fusion').total()} kernels unfused, {fused.total()} fused")
    return fused


def export(network, inputs, path, dynamo):
    """Of the network's results, the first. Opset 14 has no op for a norm or a GELU, so they are spelled out."""
    import torch

    class FirstResult(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            return self.network(**dict(zip(inputs, tensors, strict=True)))[0]

    tensors, options = tuple(map(torch.from_numpy, inputs.values())), {"opset_version": 18 if dynamo else 14}
    torch.onnx.export(
        FirstResult().eval(), tensors, path, input_names=[*inputs], dynamo=dynamo, verbose=False, **options
    )
    return path


@pytest.mark.parametrize(("precision", "limit"), [("keep", 62), ("fp16", 80)])
def test_resnet_50_with_batch_norms_has_about_a_kernel_for_each_convolution(precision, limit):
    found = kernels(f"ResNet-50 in {precision}", LIGHT_NETWORKS / "light_resnet50.onnx", precision=precision)
    assert found.total() <= limit
    assert found["FusionOp_Conv_Sum_Relu"] == 16


@EXPORTERS
def test_resnet_50_from_torch_has_at_most_80_kernels_in_fp16(tmp_path, dynamo):
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    path = export(network, {"pixel_values": floats(1, 3, 224, 224)}, tmp_path / "resnet50.onnx", dynamo)
    assert kernels("microsoft/resnet-50 in keep", path)["FusionOp_Conv_Add_Relu"] == 16
    assert kernels("microsoft/resnet-50 in fp16", path, precision="fp16").total() <= 80


@pytest.mark.parametrize(("precision", "limit"), [("keep", 60), ("fp16", 100), ("mixed", 100)])
def test_minilm_has_one_kernel_for_each_attention_and_norm(precision, limit):
    found = kernels(f"MiniLM in {precision}", MINILM, input_shapes=MINILM_SHAPES, precision=precision)
    assert found.total() <= limit
    assert (found["Attention"], found["LayerNormalization"], found["Transpose"]) == (6, 13, 0)


TOKENS = {
    "input_ids": np.random.default_rng(0).integers(100, size=(2, 12)),
    "attention_mask": (np.arange(12) < [[12], [9]]).astype(np.int64),
}
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 100, "use_cache": False}
FAMILIES = {
    "vit": (
        SMALL | {"intermediate_size": 64, "image_size": 32, "patch_size": 8},
        {"pixel_values": floats(2, 3, 32, 32)},
        {"Attention": 2, "LayerNormalization": 5, "FusionOp_MatMul_Add_Gelu": 2},
    ),
    "gpt2": (TEXT, TOKENS, {"Attention": 2, "LayerNormalization": 5, "FusionOp_Gemm_Gelu": 2}),
    "llama": (
        TEXT | {"intermediate_size": 64, "num_key_value_heads": 2},
        TOKENS,
        {"Attention": 2, "RMSNormalization": 5, "RotaryMul": 4, "Expand": 0},
    ),
    "t5": (
        TEXT | {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2},
        TOKENS | {"decoder_input_ids": TOKENS["input_ids"][:, :5].copy()},
        {"Attention": 6, "RMSNormalization": 12, "FusionOp_MatMul_Relu": 4, "Transpose": 0},
    ),
}


@pytest.mark.parametrize(
    ("dynamo", "attention"), [(True, "eager"), (False, "eager"), (False, "sdpa")], ids=["dynamo", "eager", "sdpa"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_norm_and_attention_of_a_two_layer_transformer_is_found(tmp_path, family, dynamo, attention):
    import torch
    import transformers

    sizes, inputs, expected = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    network = transformers.AutoModel.from_config(config, attn_implementation=attention)
    for parameter in network.parameters():  # or the exporter would drop the zero biases and unit scales
        parameter.data += torch.randn_like(parameter) / 10
    path = export(network, inputs, tmp_path / "model.onnx", dynamo)
    found = kernels(f"{family}, {attention}, by {'dynamo' if dynamo else 'TorchScript'}", path)
    if family == "t5" and attention == "eager":  # it adds both a position bias and a mask
        found["Attention"] = found["FusedAttention"]
    assert {op: found[op] for op in expected} == expected
    assert_close(npulab.run(path, inputs).outputs, runtime_outputs(path, inputs), tolerance=1e-4)
