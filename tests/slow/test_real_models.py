"""Published models with their real weights, against ONNX Runtime."""

import numpy as np
import pytest

import npulab
from npulab.compiler.frontend.locate import locate
from tests.support.onnx_models import assert_close, floats, runtime_outputs

pytestmark = pytest.mark.slow

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def assert_runs_like_onnx_runtime(model, inputs):
    run, expected = npulab.run(model, inputs), runtime_outputs(locate(model), inputs)
    for name, wanted in expected.items():  # shown by pytest -s
        print(f"{name}: off by {np.abs(run.outputs[name] - wanted).max() / np.abs(wanted).max():.1e} of its largest")
    assert (run.summary["fallback"], run.summary["violations"]) == ({}, [])
    assert_close(run.outputs, expected, tolerance=1e-4)


def test_minilm_runs_on_our_own_kernels_and_matches_onnx_runtime():
    position = np.arange(128)[None]
    inputs = {
        "input_ids": np.random.default_rng(0).integers(30522, size=(1, 128)),
        "attention_mask": (position < 100).astype(np.int64),
        "token_type_ids": (position >= 40).astype(np.int64),
    }
    assert_runs_like_onnx_runtime(MINILM, inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_resnet_50_exported_by_torch_matches_onnx_runtime(tmp_path, dynamo):
    import torch
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    pixels, path = floats(1, 3, 224, 224), tmp_path / "resnet50.onnx"
    torch.onnx.export(network, (torch.from_numpy(pixels),), path, input_names=["pixels"], dynamo=dynamo, verbose=False)
    assert_runs_like_onnx_runtime(path, {"pixels": pixels})
