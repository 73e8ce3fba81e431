"""PyTorch modules through `npulab.compile`, `run`, `train` and `torch.compile`, against eager PyTorch."""

import copy
import json

import numpy as np
import pytest

import npulab
from tests.support.builds import ran
from tests.support.onnx_models import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


@pytest.fixture(params=["bert", "resnet"])
def published(request, torch):
    """A module, its inputs, and the name of one of its modules."""
    import transformers

    if request.param == "resnet":
        network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return (
            network,
            {"pixel_values": torch.randn(1, 3, 224, 224)},
            "resnet.encoder.stages.2.layers.1.layer.0.convolution",
        )
    inputs = {
        "input_ids": torch.randint(30000, (2, 24)),
        "attention_mask": (torch.arange(24) < torch.tensor([[24], [17]])).long(),
    }
    return (
        transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"),
        inputs,
        "encoder.layer.7.attention.self.query",
    )


def arrays(outputs):
    return {name: tensor.detach().numpy() for name, tensor in outputs.items()}


def assert_shows(folder, module):
    names = {
        event["name"] for event in json.loads((folder / "timeline.json").read_text()) if event.get("cat") == "kernel"
    }
    assert any(name.startswith(f"{module}/") for name in names), sorted(names)[:20]


def test_a_published_module_compiles_and_matches_eager_pytorch(published, tmp_path):
    module, inputs, part = published
    npulab.compile(module, inputs).save(tmp_path / "m.npum")
    run = npulab.run(tmp_path / "m.npum", inputs)
    assert_close(run.outputs, arrays(module(**inputs)), 1e-4)
    assert (run.summary["fallback"], run.summary["violations"]) == ({}, [])
    run.save(tmp_path / "run")
    assert_shows(tmp_path / "run", part)


def test_a_published_module_matches_through_torch_compile(published, torch, tmp_path):
    module, inputs, part = published
    runs = []
    with torch.no_grad():
        found = torch.compile(module, backend="npulab", options={"out": tmp_path, "on_run": runs.append})(**inputs)
    assert_close(arrays(found), arrays(module(**inputs)), 1e-4)
    assert len(runs) == 1
    assert runs[0].summary["memory"]["weights"] > 50 * runs[0].summary["memory"]["io"]
    assert_shows(tmp_path, part)


def small_network(torch):
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 9, 5)
    )


def test_torch_compile_follows_new_shapes_new_weights_and_graph_breaks(torch):
    module = small_network(torch).eval()

    def model(x, scale):
        y = module(x) * scale
        torch._dynamo.graph_break()
        return y.softmax(-1), x.shape[0] + 1

    compiled = torch.compile(model, backend="npulab")
    for rows, scale in ((2, 2), (3, 3), (5, 4), (5, 4)):
        x = torch.randn(rows, 3, 5, 5)
        torch.testing.assert_close(compiled(x, scale), model(x, scale))
        with torch.no_grad():
            module[4].weight.mul_(1.5)


def test_a_module_trains_as_it_does_in_pytorch(torch):
    module = small_network(torch)
    module[4].bias.requires_grad = False
    twin, x, target = copy.deepcopy(module), torch.randn(8, 3, 5, 5), torch.randint(5, (8,))
    run = npulab.train(module, {"input": x, "target": target}, loss="cross-entropy", lr=0.1, steps=3)
    optimizer, losses = torch.optim.SGD(twin.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(twin(x), target)).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(run.summary["loss"], losses, rtol=1e-5)
    expected = arrays(dict(twin.named_parameters()))
    assert_close({name: run.weights[name] for name in expected}, expected)
    assert module.training


def test_a_batch_is_split_over_the_ranks_before_the_module_is_traced(torch):
    module, batch = torch.nn.Linear(4, 2), {"input": torch.randn(8, 4), "target": torch.randn(8, 2)}
    alone, shared = (npulab.train(module, batch, ranks=ranks).weights for ranks in (1, 4))
    assert_close(shared, alone)


def test_a_module_on_the_meta_device_serves_timing_only_runs(torch):
    import transformers

    with torch.device("meta"):
        module = transformers.BertModel(
            transformers.BertConfig(hidden_size=4096, num_hidden_layers=4, num_attention_heads=32)
        )
    example = {"input_ids": torch.ones(1, 64, dtype=torch.long)}
    model = npulab.compile(module, example)
    assert model.memory["weights"] == pytest.approx(4 * sum(each.numel() for each in module.parameters()), rel=0.01)
    assert npulab.run(model, timing_only=True).summary["violations"] == []
    assert npulab.train(module, example_inputs=example, ranks=2, timing_only=True).summary["violations"] == []
    with pytest.raises(npulab.InputError, match="--timing-only"):
        npulab.run(model)


@pytest.mark.parametrize("options", [{}, {"dynamic_batch_size": "2,7"}])
def test_a_dimension_stays_open_if_input_shapes_says_so(torch, options):
    module, x = small_network(torch).eval(), torch.randn(7, 3, 5, 5)
    model = npulab.compile(module, torch.randn(2, 3, 5, 5), input_shapes="input:-1,3,5,5", **options)
    assert_close(npulab.run(model, {"input": x}).outputs, arrays({"output": module(x)}))


def test_outputs_go_by_their_places_and_bfloat16_goes_in_and_out(torch):
    class Pair(torch.nn.Module):
        def forward(self, x, factor=1):
            return x * factor, None, {"x": x}

    x = torch.randn(3).bfloat16()
    outputs = npulab.run(npulab.compile(Pair(), (x, 2)), {"x": x}).outputs
    assert {name: array.astype(float).tolist() for name, array in outputs.items()} == {
        "output.0": (2 * x).tolist(),
        "output.2.x": x.tolist(),
    }


def test_a_run_traces_the_module_with_its_inputs_and_keeps_the_weights_that_it_had(torch):
    module, x = torch.nn.Sequential(torch.nn.Linear(2000, 2)), torch.randn(3, 2000)
    assert ran(npulab.run(module, {"input": x}), "kernel") == ["0/Gemm"]
    model, expected = npulab.compile(module, x), arrays({"output": module(x)})
    torch.nn.init.zeros_(module[0].weight)
    assert_close(npulab.run(model, {"input": x}).outputs, expected)


def test_what_cannot_be_traced_is_refused_with_its_cause(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    for example, message in (
        (None, "needs example inputs"),
        ({"y": 1}, r"forward\(x\)"),
        (torch.ones(2), "cannot export Branching: .*data-dependent"),
    ):
        with pytest.raises(npulab.InputError, match=message):
            npulab.compile(Branching(), example)
