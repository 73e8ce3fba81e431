"""Published models with their real weights, against ONNX Runtime."""

import numpy as np
import pytest

import npulab
from npulab.compiler.frontend.locate import locate
from tests.support.onnx_models import assert_close, floats, runtime_outputs

pytestmark = pytest.mark.slow

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
QUANTISED_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
POSITION = np.arange(128)[None]
MINILM_INPUTS = {
    "input_ids": np.random.default_rng(0).integers(30522, size=(1, 128)),
    "attention_mask": (POSITION < 100).astype(np.int64),
    "token_type_ids": (POSITION >= 40).astype(np.int64),
}
TOKENS = np.random.default_rng(0).integers(30_000, size=(1, 32))
TEXT = {"input_ids": TOKENS, "attention_mask": (POSITION[:, :32] < 28).astype(np.int64)}
DECODED = {"decoder_input_ids": TOKENS[:, :8]}

# For each model, the class that loads it and its inputs.
TRANSFORMERS = {
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", {"pixel_values": floats(1, 3, 224, 224)}),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", TEXT),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", {"input_features": floats(1, 80, 3000), **DECODED}),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", TEXT | DECODED),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT),
}


def assert_runs_like_onnx_runtime(model, inputs):
    run, expected = npulab.run(model, inputs), runtime_outputs(locate(model), inputs)
    for name, wanted in expected.items():  # shown by pytest -s
        print(f"{name}: off by {np.abs(run.outputs[name] - wanted).max() / np.abs(wanted).max():.1e} of its largest")
    assert (run.summary["fallback"], run.summary["violations"]) == ({}, [])
    assert_close(run.outputs, expected, tolerance=1e-4)


@pytest.mark.smoke
def test_minilm_runs_on_our_own_kernels_and_matches_onnx_runtime(minilm):
    assert_runs_like_onnx_runtime(minilm, MINILM_INPUTS)


def test_quantised_minilm_multiplies_on_the_cube_and_points_the_way_that_onnx_runtime_does():
    """A last digit can tip a rounding to the next integer, and the layers pass that on, so values are not compared."""
    run = npulab.run(QUANTISED_MINILM, MINILM_INPUTS, fallback=False)
    found = run.outputs["last_hidden_state"].ravel()

    def cosine_to(model):
        expected = runtime_outputs(locate(model), MINILM_INPUTS)["last_hidden_state"].ravel()
        return found @ expected / np.linalg.norm(found) / np.linalg.norm(expected)

    print(f"cosine: {cosine_to(QUANTISED_MINILM):.4f}, and {cosine_to(MINILM):.4f} to the float32 model")
    assert cosine_to(QUANTISED_MINILM) >= 0.98
    assert {task["engine"] for task in run.tasks.to_pylist() if task["op"] == "MatMulInteger"} == {"cube"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Converting a tensor")
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
def test_resnet_50_exported_by_torch_matches_onnx_runtime(tmp_path, dynamo):
    import torch
    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    pixels, path = floats(1, 3, 224, 224), tmp_path / "resnet50.onnx"
    torch.onnx.export(network, (torch.from_numpy(pixels),), path, input_names=["pixels"], dynamo=dynamo, verbose=False)
    assert_runs_like_onnx_runtime(path, {"pixels": pixels})


def export_logits(name, path, opset):
    import torch
    import transformers

    loader, inputs = TRANSFORMERS[name]
    # The exporter fails on T5's default attention.
    options = {"dtype": torch.float32, "attn_implementation": "eager" if "t5" in name else "sdpa"}

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = getattr(transformers, loader).from_pretrained(name, **options)
            self.network.config.use_cache = False

        def forward(self, *tensors):
            return self.network(**dict(zip(inputs, tensors, strict=True))).logits

    tensors = tuple(torch.from_numpy(array.copy()) for array in inputs.values())
    torch.onnx.export(Logits().eval(), tensors, path, input_names=list(inputs), opset_version=opset, verbose=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "opset"),
    # From opset 23 on, torch writes attention as one node.
    [*((name, 20) for name in TRANSFORMERS), ("HuggingFaceTB/SmolLM2-135M-Instruct", 23)],
)
def test_a_transformer_exported_by_torch_matches_onnx_runtime(tmp_path, name, opset):
    export_logits(name, tmp_path / "model.onnx", opset)
    assert_runs_like_onnx_runtime(tmp_path / "model.onnx", TRANSFORMERS[name][1])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_language_model_from_the_hub_gives_the_text_of_transformers(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts, tokenizer = (
        ["The capital of France is", "Gravity"],
        AutoTokenizer.from_pretrained(name, padding_side="left"),
    )
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(prompts, return_tensors="pt", padding=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = model.generate(**given, max_new_tokens=12, do_sample=False)[:, given["input_ids"].shape[1] :]
    run = npulab.generate(f"hf://{name}", prompt=prompts, new_tokens=12, precision="fp32")
    assert run.summary["generation"]["text"] == tokenizer.batch_decode(answers, skip_special_tokens=True)
