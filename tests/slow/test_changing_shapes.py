"""Published models with open shapes, each from one compiled file, against ONNX Runtime."""

import numpy as np
import pytest

import npulab
from npulab.compiler.frontend.locate import locate
from tests.support.onnx_models import assert_close, runtime_outputs

pytestmark = pytest.mark.slow

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CORNERS = [(1, 8), (1, 256), (8, 8), (8, 256), (3, 77)]


def assert_one_file_serves(model, sets, folder, tolerance, **options):
    npulab.compile(model, **options).save(folder / "model.npum")
    for inputs in sets:
        run, expected = npulab.run(folder / "model.npum", inputs), runtime_outputs(locate(model), inputs)
        for name, wanted in expected.items():  # shown by pytest -s
            error = np.abs(run.outputs[name] - wanted).max() / np.abs(wanted).max()
            print(f"{name} {wanted.shape}: off by {error:.1e} of its largest")
        assert (run.summary["fallback"], run.summary["violations"]) == ({}, [])
        assert_close(run.outputs, expected, tolerance)


def sentences(batch, length):
    position = np.broadcast_to(np.arange(length), (batch, length))
    return {
        "input_ids": np.random.default_rng(length).integers(30522, size=(batch, length)),
        "attention_mask": (position < length - np.arange(batch)[:, None]).astype(np.int64),
        "token_type_ids": (position >= length // 2).astype(np.int64),
    }


@pytest.mark.parametrize(
    "options", [{"input_shapes": "input_ids:1~8,8~256"}, {"input_shapes": "input_ids:-1,-1", "dynamic_dims": CORNERS}]
)
def test_minilm_serves_many_shapes(options, tmp_path):
    assert_one_file_serves(MINILM, [sentences(*shape) for shape in CORNERS], tmp_path, 1e-4, **options)


def test_a_voice_speaks_for_as_long_as_its_text_decides(tmp_path):
    """The flows magnify rounding: ONNX Runtime differs from itself by as much when its rewrites are on."""
    texts = [np.random.default_rng(0).integers(1, 100, size=(1, length)) for length in (12, 41)]
    sets = [{"input": text, "input_lengths": np.int64([text.size]), "scales": np.float32([0, 1, 0])} for text in texts]
    assert_one_file_serves(VOICE, sets, tmp_path, 1e-3, input_shapes="input:1,-1")
