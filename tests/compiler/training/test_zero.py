"""ZeRO trains to the weights of one rank, with the memory and the traffic of its paper."""

import numpy as np
import pytest
import torch
from torch import nn

import npulab
from tests.support.devices import device_with
from tests.support.eager import assert_trains_alike
from tests.support.language import config_file, random_model, saved, tokens
from tests.support.training import assert_same_weights, batch_of, descend, mlp, mlp_weights, rows_of, sent_bytes

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "dtype": "bfloat16"}
LAYER = 1024 * (2 * 1024 + 2 * 256 + 3 * 4096) + 2 * 1024
PARAMETERS = 2 * LAYER + 2 * 97 * 1024 + 1024


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("options", [{"bucket_mb": 0}, {"micro_batch": 1}, {"micro_batch": 1, "overlap": False}])
def test_sizes_that_do_not_divide_train_as_by_hand(stage, options):
    batch = batch_of(6)
    run = npulab.train(mlp(3), batch, ranks=3, zero=stage, steps=2, lr=0.1, freeze="w1", jitter=stage, **options)
    weights, losses = descend(mlp_weights(3), batch, 0.1, steps=2, frozen=["w1"])
    for own in run.rank_weights:
        assert_same_weights(own, weights)
    assert (run.summary["loss"], run.summary["violations"]) == (pytest.approx(losses), [])


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_language_model_with_tied_and_frozen_weights_is_clipped_by_the_norm_of_all_shards(stage, tmp_path):
    folder, batch = saved(random_model("qwen2"), tmp_path), {"input_ids": tokens(4, 7)}
    options = {"steps": 2, "optimizer": "momentum", "lr": 0.1, "clip_grad": 0.5, "freeze": "*.0.mlp.*", "effort": 0}
    run = npulab.train(folder, batch, ranks=2, micro_batch=1, zero=stage, recompute=1, jitter=1, **options)
    assert_same_weights(run.weights, npulab.train(folder, batch, **options).weights)
    assert run.summary["violations"] == []


@pytest.mark.slow
def test_stage_3_sums_the_shards_of_a_weight_that_two_stages_share(tmp_path):
    folder, batch = saved(random_model("qwen2"), tmp_path), {"input_ids": tokens(4, 8)}
    options = {"steps": 2, "lr": 0.1, "clip_grad": 0.5, "effort": 0}
    mesh = {"ranks": 8, "pp": 2, "tp": 2, "sp": True, "micro_batch": 1, "schedule": "zero-bubble"}
    run = npulab.train(folder, batch, zero=3, recompute="full", jitter=1, **mesh, **options)
    assert_same_weights(run.weights, npulab.train(folder, batch, **options).weights)
    assert run.summary["violations"] == []


@pytest.mark.slow
def test_a_modules_convolutions_and_transposed_weights_are_gathered_again_for_the_backward_pass():
    module = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 4))
    batch = {"input": torch.randn(4, 2, 3, 3), "target": torch.randn(4, 4)}
    run = assert_trains_alike(module, batch, ranks=2, zero=3, optimizer="adamw", lr=0.01)
    gathers = [(row["phase"], row["layer"]) for row in rows_of(run, kind="collective", op="AllGather")]
    assert gathers == [("forward", 0), ("forward", 3), ("forward", 5), ("backward", 5), ("backward", 3)]


@pytest.mark.parametrize(("stage", "dtype"), [(1, "fp32"), (2, "half"), (3, "fp32")])
def test_a_float16_step_loses_its_scale_once(stage, dtype):
    options = {"ranks": 2, "micro_batch": 2 if stage > 1 else None, "precision": "fp16", "grad_dtype": dtype}
    run = npulab.train(mlp(), batch_of(), zero=stage, lr=0.1, **options)
    assert_same_weights(run.weights, descend(mlp_weights(), batch_of(), 0.1)[0], atol=1e-4)


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_the_masters_of_rounded_weights_start_from_the_checkpoints_values(stage, tmp_path):
    folder, batch = saved(random_model("llama", num_hidden_layers=1), tmp_path), {"input_ids": tokens(2, 7)}
    options = {"ranks": 2, "steps": 3, "precision": "bf16", "optimizer": "adamw", "effort": 0}
    plain, run = (npulab.train(folder, batch, zero=zero, **options) for zero in (0, stage))
    assert all(np.array_equal(run.weights[name], weight) for name, weight in plain.weights.items())


@pytest.mark.parametrize(("stage", "expected"), [(1, [2, 4, 12 / 4]), (2, [2, 1, 12 / 4]), (3, [2 / 4, 1, 12 / 4])])
def test_a_parameter_takes_the_bytes_of_the_paper(stage, expected, tmp_path):
    options = {"seq": 16, "ranks": 4, "global_batch": 8, "micro_batch": 1, "optimizer": "adamw", "effort": 0}
    memory = npulab.train(config_file(tmp_path, **WIDE), zero=stage, estimate=True, **options).memory_by_use
    found = [memory[use] / PARAMETERS for use in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("stage", "gathers"), [(1, 1), (2, 1), (3, 2)])
def test_the_links_carry_as_much_as_for_an_all_reduce_or_half_as_much_again(stage, gathers, tmp_path):
    """An all-reduce is a reduce-scatter and an all-gather. No backward pass reads the embedding's table."""
    options = {"seq": 16, "ranks": 4, "grad_dtype": "half", "timing_only": True, "effort": 0}
    run = npulab.train(config_file(tmp_path, **WIDE), zero=stage, **options)
    gathered = gathers * PARAMETERS - (gathers - 1) * 97 * 1024
    assert sent_bytes(run) == {"reduce_scatter": 2 * PARAMETERS, "all_gather": 2 * gathered}
    scatters, step = rows_of(run, kind="collective", op="ReduceScatter"), run.steps.to_pylist()[0]
    assert len(step["reduce_ns"]) == len(scatters) > 1
    assert step["bp_end_ns"] <= scatters[-1]["start_ns"]


def test_stage_3_gathers_a_layer_ahead_and_holds_no_more_for_more_layers(tmp_path):
    def trained(layers, **options):
        config = config_file(tmp_path, **WIDE, num_hidden_layers=layers)
        return npulab.train(config, ranks=8, zero=3, timing_only=True, effort=0, **options)

    few, many = (trained(layers, seq=16).summary["memory_by_use"]["activations"] for layers in (3, 6))
    assert many - few < 2 * LAYER  # three more layers' shards of float32 gradients are 1.5 bytes for each of one's
    run = trained(3, seq=4096)
    (gather,) = rows_of(run, kind="collective", op="AllGather", phase="forward", layer=2)
    before = [row for row in rows_of(run, kind="kernel", phase="forward", layer=1) if row["op"] != "PackShards"]
    assert before[0]["start_ns"] < gather["start_ns"] < gather["end_ns"] < before[-1]["end_ns"]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_runtime_goes_on_from_its_shards_with_any_buckets_and_refuses_another_split(stage):
    runtime, options = npulab.Runtime(ranks=2), {"optimizer": "adamw", "lr": 0.01}
    npulab.train(mlp(), batch_of(), runtime=runtime, zero=stage, **options)
    run = npulab.train(mlp(), batch_of(), runtime=runtime, zero=stage, bucket_mb=0, **options)
    assert_same_weights(run.weights, npulab.train(mlp(), batch_of(), steps=2, **options).weights)
    with pytest.raises(npulab.InputError, match="but the runtime holds a"):
        npulab.train(mlp(), batch_of(), runtime=runtime, **options)


@pytest.mark.slow
def test_a_step_that_does_not_fit_is_told_the_least_stage_that_does(tmp_path):
    options = {"seq": 16, "ranks": 8, "optimizer": "adamw", "device": device_with(hbm_bytes=400 << 20), "effort": 0}
    found = npulab.train(config_file(tmp_path, **WIDE), estimate=True, **options)
    assert "--zero 1" in [remedy.flag for remedy in found.remedies]


def test_graphs_for_each_rank_and_unknown_stages_are_refused():
    with pytest.raises(npulab.InputError, match=r"--zero .* a model for each rank"):
        npulab.train([mlp(), mlp()], batch_of(), zero=1)
    with pytest.raises(npulab.InputError, match="--zero must be 0, 1, 2 or 3"):
        npulab.train(mlp(), batch_of(), zero=4)


def test_a_runtime_refuses_other_shards_of_the_same_size():
    options = {"runtime": npulab.Runtime(ranks=4), "zero": 3}
    npulab.train(mlp(), batch_of(), tp=2, shard={"w*": "column"}, **options)
    with pytest.raises(npulab.InputError, match="needs another shard of variable"):
        npulab.train(mlp(), batch_of(), **options)


def test_stage_3_gathers_a_weight_in_the_dtype_in_which_it_is_read():
    options = {"ranks": 2, "steps": 2, "precision": "bf16", "keep_dtype": ["product0"], "bucket_mb": 0}
    whole, run = (npulab.train(mlp(), batch_of(), lr=0.5, zero=stage, **options) for stage in (0, 3))
    assert_same_weights(run.weights, whole.weights, 2e-3)  # bfloat16's step at 0.5
    gathered = {row["name"].split("/")[0]: row["input_types"][0] for row in rows_of(run, op="AllGather")}
    assert (gathered["w0"], gathered["w1"]) == ("f32[32]", "bf16[32]")
