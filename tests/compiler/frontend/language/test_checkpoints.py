"""Opening a language model: what is read, and what is refused."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.numpy import load_file, save_file

import npulab
from npulab.compiler.frontend.language import read_language_model
from npulab.compiler.graph.weights import Weight
from tests.support.language import config_file, edit_json, logits_of, random_model, saved, tokens

INPUTS = {"input_ids": tokens(2, 5)}


@pytest.fixture(scope="module")
def model():
    return random_model("qwen2")


@pytest.fixture
def folder(model, tmp_path):
    return saved(model, tmp_path / "tiny")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "falcon"}, "the family 'falcon', which npulab lacks; it builds llama, mistral"),
        ({"model_type": None}, "has no model_type"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "the rope scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "the rope scaling 'longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "for each type of layer"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor and high_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "a partial_rotary_factor of 0.5"),
        ({"hidden_act": "relu2"}, "the activation 'relu2'"),
        ({"quantization_config": {"bits": 4}}, "a quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "the architecture 'LlamaForSequenceClassification'"),
        ({"model_type": "gemma", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3 key-value heads"),
        ({"hidden_size": "wide"}, "hidden_size: Input should be a valid integer"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers: Input should be less than or equal to 1024"),
        ({"model_type": "mixtral", "num_local_experts": 1}, "cannot choose 2 of 1 experts"),
    ],
)
def test_a_config_that_cannot_be_built_rightly_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(config_file(tmp_path, **settings), seq=4, timing_only=True)


def test_a_config_alone_serves_for_times_and_gives_those_of_the_checkpoint(folder):
    config = folder / "config.json"
    alone = npulab.run(config, seq=5, batch=2, timing_only=True)
    assert alone.tasks.equals(npulab.run(folder, INPUTS).tasks)
    for call in (lambda: npulab.run(config, seq=5), lambda: npulab.generate(config, prompt_tokens=5)):
        with pytest.raises(npulab.InputError, match="comes with no weights, so it serves only for --timing-only"):
            call()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("model.safetensors.index.json", '{"weight_map": {"w": "1.safetensors"}}', "which is not beside it"),
        ("pytorch_model.bin", "", "npulab reads no other format"),
    ],
)
def test_a_folder_that_lacks_its_weights_serves_for_times(tmp_path, file, content, message):
    config_file(tmp_path).with_name(file).write_text(content, encoding="utf-8")
    assert npulab.run(tmp_path, seq=4, timing_only=True).summary["violations"] == []
    assert npulab.train(tmp_path, seq=4, estimate=True)
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(tmp_path, seq=4)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_whoever_names_one_file_of_a_checkpoint_for_values_is_sent_to_its_folder(folder, file):
    with pytest.raises(npulab.InputError, match=r"name (the|its) folder"):
        npulab.run(folder / file, INPUTS)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_key_that_the_family_does_not_read_changes_nothing(tmp_path, family):
    model = random_model(family)
    edit_json(saved(model, tmp_path) / "config.json", "hidden_activation", "activation_function", hidden_act="relu")
    np.testing.assert_allclose(npulab.run(tmp_path, INPUTS).outputs["logits"], logits_of(model, **INPUTS), atol=1e-4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_float16_checkpoint_becomes_bfloat16_without_a_warning(tmp_path):
    npulab.run(saved(random_model("llama").half(), tmp_path), INPUTS, precision="bf16")


def test_a_timing_only_run_reads_no_weight(folder, monkeypatch):
    read, real = [], Weight._read
    monkeypatch.setattr(Weight, "_read", lambda weight, *given: read.append(weight.type.nbytes) or real(weight, *given))
    npulab.run(folder, seq=4, timing_only=True, precision="bf16")
    npulab.generate(folder, prompt_tokens=4, new_tokens=3, timing_only=True)
    assert max(read) <= 4096


def test_from_the_hub_only_the_files_that_are_needed_are_downloaded(model, tmp_path, monkeypatch):
    folder, fetched = saved(model, tmp_path, max_shard_size="40KB"), []

    def download(repository, name, revision):
        assert (repository, revision) == ("acme/tiny", "v2")
        if not (folder / name).exists():
            raise RemoteEntryNotFoundError("404", response=Mock(headers={}))
        fetched.append(name)
        return folder / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert npulab.run("hf://acme/tiny@v2", seq=4, timing_only=True).summary["model"] == "tiny"
    assert npulab.estimate("hf://acme/tiny@v2/", seq=4)
    assert set(fetched) == {"config.json"}
    logits = npulab.run("hf://acme/tiny@v2", INPUTS).outputs["logits"]
    np.testing.assert_allclose(logits, logits_of(model, **INPUTS), atol=1e-4)


def test_no_code_of_the_repository_is_run(folder, model):
    (folder / "modeling_own.py").write_text("raise SystemExit('it ran')", encoding="utf-8")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    np.testing.assert_allclose(npulab.run(folder, INPUTS).outputs["logits"], logits_of(model, **INPUTS), atol=1e-4)


def test_it_compiles_to_a_file_that_needs_the_checkpoint_no_more(cli, folder, model):
    assert cli("compile", folder, "--seq", 5, "--batch", 2, "--out", "tiny.npum").status == 0
    assert [cli(command, folder, "--seq", 5).status for command in ("inspect", "check")] == [0, 0]
    shutil.rmtree(folder)
    run = npulab.run("tiny.npum", INPUTS)
    np.testing.assert_allclose(run.outputs["logits"], logits_of(model, **INPUTS), atol=1e-4)
    assert run.summary["throughput"]["tokens_per_s_per_device"] == pytest.approx(10e9 / run.summary["step_ns"][0])


def test_the_flops_behind_mfu_are_those_that_a_worked_example_counts(tmp_path):
    """Each layer has 32 × (32 + 16 + 16 + 32 + 3 × 48) weights, and the head 97 × 32. Queries see 1 + 2 + 3 keys."""
    summary = npulab.run(config_file(tmp_path), seq=3, timing_only=True).summary
    flops = 2 * (3 * (2 * 7680 + 3104) + 2 * 6 * 2 * 32)
    peak = 2 * 24 * 4096 * 1.8
    assert summary["throughput"]["mfu"] == pytest.approx(flops / summary["step_ns"][0] / peak)


def rewritten(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "has no floating-point tensor 'model.norm.weight'"),
        (lambda tensors: tensors.update({EMBEDDING: np.ones((9, 32), "f4")}), r"is f32\[9,32\], but its config needs"),
        (
            lambda tensors: tensors.update({"lm_head.weight": -tensors[EMBEDDING]}),
            "ties 'lm_head.weight' .* they differ",
        ),
    ],
    ids=["lacking", "of another shape", "not tied after all"],
)
def test_tensors_that_contradict_the_config_are_named(folder, change, message):
    rewritten(folder, change)
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(folder, INPUTS)


@pytest.mark.parametrize("take", [dict.get, dict.pop], ids=["as well", "instead"])
def test_a_tied_weight_may_be_stored_as_the_head(folder, model, take):
    rewritten(folder, lambda tensors: tensors.update({"lm_head.weight": take(tensors, EMBEDDING)}))
    np.testing.assert_allclose(npulab.run(folder, INPUTS).outputs["logits"], logits_of(model, **INPUTS), atol=1e-4)


def test_a_file_that_is_cut_short_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(npulab.InputError, match=r"model\.safetensors is damaged, cut short"):
        npulab.run(folder, INPUTS)


@pytest.mark.parametrize("shard", ["absent.safetensors", "../tiny/whole.safetensors"])
def test_an_index_may_list_only_shards_beside_it(folder, shard):
    (folder / "model.safetensors").rename(folder / "whole.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}), encoding="utf-8")
    with pytest.raises(npulab.InputError, match="which is not beside it"):
        npulab.run(folder, INPUTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs its input's length: give --seq N"),
        ({"batch": 2}, "needs their length too"),
        ({"inputs": {"input_ids": [[1, -1]]}}, "the token -1 is not in the vocabulary of 97"),
        ({"inputs": {"input_ids": [[1, 2]], "attention_mask": [[1]]}}, r"attention_mask has the shape \[1, 1\]"),
    ],
)
def test_inputs_that_it_cannot_take_are_refused(folder, arguments, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(folder, **arguments)


def test_fp32_is_refused_for_another_model_that_holds_narrow_floats():
    with pytest.raises(npulab.InputError, match="widens only a language model's checkpoint"):
        npulab.compile(npulab.parse_graph("x = Input(type=f16[2])\ny = Neg(x)\nreturn y"), precision="fp32")


def test_accuracy_compares_it_with_float32(folder):
    found = npulab.accuracy(folder, INPUTS, precision="bf16", tolerance=0.1)
    assert 1e-3 < found.as_given.error < 0.1


def test_every_published_shape_is_read(shared):
    configs = sorted(shared("llm/configs").glob("*.json"))
    known = [file for file in configs if "bloom" not in file.name]
    assert len([read_language_model(file) for file in known]) > 40
