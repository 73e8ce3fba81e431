"""A module's attention, norms, rotary embeddings, gated units and loss get the device's gradient kernels."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

import npulab
from tests.support.eager import Holding, assert_holds_state, assert_trains_alike
from tests.support.fusing import attention_work
from tests.support.onnx_models import assert_close

KERNELS = "Attention", "RMSNormalization", "RotaryMul", "SwiGLU"


def kernels(run):
    return [task for task in run.trace.tasks.to_pylist() if task["kind"] == "kernel" and task["step"] == 0]


def counts(run):
    return Counter(task["op"] for task in kernels(run))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, grad: -grad)


def test_a_hand_written_block_has_one_kernel_each_way_for_each_part():
    def block(module, x):
        q, k, v = module.qkv(module.norm(x + module.shift)).unflatten(-1, (8, 4)).split([4, 2, 2], 2)
        q = q * module.cos + torch.cat([-q[..., 2:], q[..., :2]], -1) * module.sin
        heads = (each.transpose(1, 2) for each in (q, k, v))
        x = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
        logits = functional.silu(module.gate(x)) * module.up(x)
        return functional.cross_entropy(logits.mT, module.labels, reduction="none")

    tables = {name: nn.Parameter(torch.randn(3, 1, 4)) for name in ("cos", "sin")}
    tables["shift"] = nn.Parameter(torch.zeros(4))
    layers = {"qkv": nn.Linear(4, 32), "norm": nn.RMSNorm(4), "gate": nn.Linear(16, 5), "up": nn.Linear(16, 5)}
    module = Holding(block, labels=torch.tensor([[1, -100, 4], [0, 2, 2]]), **tables, **layers)
    with attention_work() as work:
        found = counts(assert_trains_alike(module, {"x": torch.randn(2, 3, 4), "target": torch.randn(2, 3)}))
    assert work["AttentionGrad"].causal
    assert [found[f"{op}Grad"] for op in (*KERNELS, "SoftmaxCrossEntropy")] == [1] * 5
    assert (found["Attention"], found["Expand"], found["LogSoftmax"]) == (1, 0, 0)


def test_what_bends_a_gradient_inside_a_pattern_still_does():
    def hooked(x):
        x.register_hook(lambda grad: 3 * grad)
        return x

    def hooked_node(x):
        x.grad_fn.register_hook(lambda grads, _: tuple(grad * 2 for grad in grads))
        return x

    def forward(module, x):
        x = module.layer(x)
        for bend in (torch.detach, Reversed.apply, hooked, hooked_node, lambda x: x.clone().mul_(2)):
            x = x * bend(x.sigmoid()) + x
        return x * Reversed.apply(x).sigmoid()

    assert_trains_alike(Holding(forward, layer=nn.Linear(4, 4)), {"x": torch.randn(8, 4), "target": torch.randn(8, 4)})


def language_model(family, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "use_cache": False}
    if family == "gpt2":
        sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"sliding_window": 5, "attn_logit_softcapping": 2.0} if family == "gemma2" else {}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "attention", "is_padded"),
    [
        *((family, "eager", True) for family in ("llama", "gemma2", "gpt2")),
        *(("qwen3", "sdpa", True), ("llama", "sdpa", False), ("gemma2", "eager", False), ("gpt2", "sdpa", False)),
    ],
)
def test_a_language_model_runs_and_trains_on_causal_attention(family, attention, is_padded):
    module, inputs = language_model(family, attention), {"input_ids": torch.randint(50, (2, 12))}
    if is_padded:
        inputs["attention_mask"] = (torch.arange(12) >= torch.tensor([[3], [0]])).long()
    with attention_work() as forward:
        inferred = npulab.run(module, inputs)
    assert_close(inferred.outputs, {"logits": module(**inputs).logits.detach()})
    with attention_work() as both:
        trained = assert_trains_alike(module, inputs | {"target": inputs["input_ids"].roll(1)}, loss="cross-entropy")
    assert [*forward, *both] == ["Attention", "Attention", "AttentionGrad"]
    for work in (*forward.values(), *both.values()):
        assert (work.causal, work.reach) == (True, 5 if family == "gemma2" else None)
        assert work.inputs[1].shape[1] == (4 if family == "gpt2" else 2)
    for found in map(counts, (inferred, trained)):
        assert (found["Attention"], found["Transpose"], found["Softmax"]) == (1, 0, 0)


@pytest.mark.slow
def test_a_models_own_loss_is_one_kernel_and_a_mean_over_all_micro_batches():
    module, tokens = language_model("llama", "sdpa"), torch.randint(50, (4, 12))
    batch = {"input_ids": tokens, "labels": torch.where(tokens < 20, -100, tokens)}
    run = npulab.train(module, batch, loss="output", micro_batch=2, steps=1, lr=0.1)
    module(**batch).loss.backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_holds_state(run.weights, module)
    assert (counts(run)["SoftmaxCrossEntropyGrad"], counts(run)["LogSoftmax"]) == (2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_mixture_of_experts_is_pointed_to_its_checkpoint(family):
    module, tokens = language_model(family, "sdpa"), torch.randint(50, (2, 12))
    with pytest.raises(npulab.InputError, match="save_pretrained"):
        npulab.run(module, {"input_ids": tokens})
    with pytest.raises(npulab.InputError, match="save_pretrained"):
        npulab.train(module, {"input_ids": tokens, "target": tokens}, loss="cross-entropy")
