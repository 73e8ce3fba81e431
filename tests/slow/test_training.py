"""Training against PyTorch's autograd and optimisers. PyTorch is imported only when a test runs."""

import copy
import io

import numpy as np
import onnx
import pytest

import npulab
from tests.support.onnx_models import floats

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore:Converting a tensor"),
]
CLASSES = 5


def mlp(nn):
    layers = nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, CLASSES)
    return nn.Sequential(*layers), floats(8, 6)


def cnn(nn):
    first = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    second = nn.Conv2d(8, 8, 3, 2, 1, groups=2, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(8, CLASSES)), floats(4, 3, 12, 12)


def transformer(nn):
    block = nn.TransformerEncoderLayer(16, 4, 32, dropout=0, activation="gelu", batch_first=True)
    # The keys' bias has a gradient of 0, and AdamW would blow its rounding error up into whole steps.
    block.self_attn = nn.MultiheadAttention(16, 4, bias=False, batch_first=True)
    tokens = np.random.default_rng(0).integers(11, size=(4, 6))
    return nn.Sequential(nn.Embedding(11, 16), block, nn.Linear(16, CLASSES)), tokens


def prepared(network, loss):
    """The module, its export, and a batch."""
    import torch

    torch.manual_seed(0)
    module, x = network(torch.nn)
    for parameter in module.parameters():  # the exporter stores equal tensors once
        parameter.data += 0.1 * torch.randn_like(parameter)
    file = io.BytesIO()
    options = {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING}
    torch.onnx.export(copy.deepcopy(module), (torch.from_numpy(x),), file, input_names=["x"], **options)
    shape = copy.deepcopy(module)(torch.from_numpy(x)).shape
    target = floats(*shape) if loss == "mse" else np.random.default_rng(1).integers(CLASSES, size=shape[:-1])
    model = onnx.load_from_string(file.getvalue())
    # Tracing ran the model once, which moved the running statistics in the file.
    stored = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    module.load_state_dict(stored, strict=False)
    return module, model, {"x": x, "target": target}


def backward(module, batch, loss):
    import torch

    output, target = module(torch.from_numpy(batch["x"])), torch.from_numpy(batch["target"])
    if loss == "mse":
        value = torch.nn.functional.mse_loss(output, target)
    else:
        value = torch.nn.functional.cross_entropy(output.flatten(0, -2), target.flatten())
    module.zero_grad()
    value.backward()
    return value.item()


@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
@pytest.mark.parametrize("network", [mlp, cnn, transformer])
def test_gradients_are_those_of_autograd(network, loss):
    module, model, batch = prepared(network, loss)
    runtime = npulab.Runtime()
    run = npulab.train(model, batch, loss=loss, optimizer="momentum", runtime=runtime)
    assert run.summary["loss"] == pytest.approx([backward(module, batch, loss)], rel=1e-5)
    for name, parameter in module.named_parameters():
        expected = parameter.grad.numpy()
        found = runtime.variables()[f"optimizer/{name}/velocity"]  # the first velocity is the gradient
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adamw"])
@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
@pytest.mark.parametrize("network", [mlp, cnn, transformer])
def test_five_steps_end_at_the_weights_that_pytorch_reaches(network, loss, optimizer):
    import torch

    module, model, batch = prepared(network, loss)
    run = npulab.train(model, batch, loss=loss, optimizer=optimizer, steps=5)
    reference = {
        "sgd": torch.optim.SGD(module.parameters(), lr=0.01),
        "momentum": torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9),
        "adamw": torch.optim.AdamW(module.parameters()),
    }[optimizer]
    losses = []
    for _ in range(5):
        losses.append(backward(module, batch, loss))
        reference.step()
    assert run.summary["loss"] == pytest.approx(losses, rel=1e-5)
    assert run.summary["violations"] == []
    # PyTorch's running variance is unbiased, and ONNX's is not.
    for name, tensor in module.state_dict().items():
        if not name.endswith(("running_var", "num_batches_tracked")):
            np.testing.assert_allclose(run.weights[name], tensor.numpy(), rtol=0, atol=1e-5, err_msg=name)


def test_minilm_lowers_its_loss_on_two_ranks():
    ids = np.random.default_rng(0).integers(1000, 30_000, size=(4, 16))
    batch = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0, "target": floats(4, 16, 384)}
    model = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    run = npulab.train(model, batch, ranks=2, steps=5, optimizer="adamw", lr=1e-4)
    assert all(np.diff(run.summary["loss"]) < 0)
    assert len(run.summary["loss"]) == 5
    assert run.summary["violations"] == []
