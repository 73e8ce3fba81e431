"""A file from PyTorch's exporter trains as its module does, as far as the file tells."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import npulab
from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.onnx.restoring import restored
from tests.support.eager import Holding, descend


def assert_trains_like(module, model, batch, names):
    run = npulab.train(model, batch, lr=0.1, steps=3)
    descend(module, batch)
    assert run.summary["trained"] == names
    for name in names:
        np.testing.assert_allclose(run.weights[name], module.state_dict()[name], atol=1e-5, err_msg=name)


def two_norms(how, **parts):
    return Holding(how, norms=nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4)), **parts).eval()


NORMS = ["norms.0.bias", "norms.0.weight", "norms.2.bias", "norms.2.weight"]


def test_buffers_stay_a_scalar_learns_and_norms_that_start_alike_part():
    module = two_norms(
        lambda module, x: module.norms(x + module.places[:2] + module.shift) * module.scale,
        places=torch.randn(5, 4),
        shift=torch.randn(4),
        scale=nn.Parameter(torch.tensor(2.0)),
    )
    batch = {"x": torch.randn(2, 4), "target": torch.randn(2, 4)}
    model = torch.onnx.export(module, (batch["x"],), verbose=False).model_proto
    assert_trains_like(module, model, batch, [*NORMS, "scale"])


def test_a_tied_head_a_padding_row_and_a_frozen_batch_norm_are_as_in_the_module():
    def forward(module, x):
        hidden = module.norm(module.table((x > 0).long())).tanh()
        return nn.functional.linear(hidden, module.table.weight)

    module = Holding(forward, table=nn.Embedding(3, 4, padding_idx=1), norm=nn.BatchNorm1d(5)).eval()
    batch = {"x": torch.randn(2, 5), "target": torch.randn(2, 5, 3)}
    model = torch.onnx.export(module, (batch["x"],), verbose=False).model_proto
    assert_trains_like(module, model, batch, ["norm.bias", "norm.weight", "table.weight"])


@pytest.mark.parametrize("optimize", [False, True])
def test_copies_of_a_layer_part_and_a_second_name_is_no_lost_parameter(optimize):
    def layer():
        own = {"weight": nn.Parameter(torch.eye(4).cumsum(0)), "bias": nn.Parameter(torch.arange(4.0))}
        return Holding(lambda module, x: torch.addmm(module.bias, x, module.weight).tanh(), **own)

    module = Holding(lambda module, x: module.b(module.a(x)), a=layer(), b=layer()).eval()
    module.unused = nn.ParameterList([module.a.bias]) if optimize is False else None
    batch = {"x": torch.randn(2, 4), "target": torch.randn(2, 4)}
    model = torch.onnx.export(module, (batch["x"],), verbose=False, optimize=optimize).model_proto
    assert npulab.train(model, batch, lr=0.1, steps=3).summary["loss"] == pytest.approx(
        descend(module, batch), rel=1e-5
    )


def test_a_file_that_has_lost_a_parameter_is_refused_unless_that_is_frozen_or_only_times_are_wanted():
    module = two_norms(lambda module, x: module.norms(x) * module.warmth.exp(), warmth=nn.Parameter(torch.rand(4)))
    batch = {"x": torch.randn(2, 4), "target": torch.randn(2, 4)}
    folded, whole = (
        torch.onnx.export(module, (batch["x"],), verbose=False, optimize=optimize).model_proto
        for optimize in (True, False)
    )
    with pytest.raises(npulab.InputError, match=r"lacks the parameters 'warmth'.*optimize=False"):
        npulab.train(folded, batch)
    for how in ({"freeze": "warmth"}, {"timing_only": True}):
        assert npulab.train(folded, batch, **how).summary["trained"] == NORMS
    assert_trains_like(module, whole, batch, [*NORMS, "warmth"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_norms_that_the_older_exporter_stored_as_one_part():
    module, file = two_norms(lambda module, x: module.norms(x)), io.BytesIO()
    batch = {"x": torch.randn(2, 4), "target": torch.randn(2, 4)}
    torch.onnx.export(module, (batch["x"],), file, dynamo=False, input_names=["x"])
    assert_trains_like(module, onnx.load_from_string(file.getvalue()), batch, NORMS)


def test_restoring_a_file_leaves_its_weights_where_they_are():
    module = nn.Linear(256, 256)
    source = OnnxSource(torch.onnx.export(module.eval(), (torch.randn(2, 256),), verbose=False).model_proto)
    before = source.model.SerializeToString()
    found = restored(source)
    assert found.model.ByteSize() < module.weight.nbytes < len(before)
    assert source.model.SerializeToString() == before
    (weight,) = (each for each in found.model.graph.initializer if each.name == "weight")
    np.testing.assert_array_equal(found.weight(weight).load(), module.weight.detach())
