"""`torch.compile(backend="npulab")` gives what eager PyTorch gives."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.eager import assert_holds_state, descend


def compiled(function, **how):
    return torch.compile(function, backend="npulab", **how)


def test_a_weight_is_seen_however_it_was_written():
    module, x, runs = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(2, 4), []
    writes = (
        lambda: None,
        lambda: module[0].weight.data.mul_(2),
        lambda: module[1].running_var.numpy().fill(3),
        lambda: setattr(module[0], "bias", nn.Parameter(torch.randn(4))),
    )
    function = compiled(module, options={"on_run": runs.append})
    with torch.no_grad():
        for write in writes:
            write()
            assert_close(function(x), module(x))
    assert [run.summary["memory"]["weights"] > 0 for run in runs] == [True] * len(writes)


def test_each_call_draws_anew_and_a_seed_repeats_it():
    function, x = compiled(lambda x: nn.functional.dropout(x) + torch.rand_like(x)), torch.ones(64)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(function(x), first)
    assert not torch.equal(first, second)


def test_a_graph_with_nothing_random_leaves_the_generator_alone_under_inference_mode():
    with torch.inference_mode():
        module, x = nn.Linear(4, 4), torch.randn(2, 4)
        state = torch.get_rng_state()
        assert_close(compiled(module, mode="reduce-overhead")(x), module(x))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_compiled_part_passes_gradients_on_and_updates_its_buffers():
    part = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.GELU(), nn.LayerNorm(4))
    module, runs = nn.Sequential(nn.Linear(4, 4), part, nn.Linear(4, 2)), []
    eager, batch = copy.deepcopy(module), {"input": torch.randn(8, 4), "target": torch.randn(8, 2)}
    part.forward = compiled(part.forward, options={"on_run": runs.append})
    assert descend(module, batch) == pytest.approx(descend(eager, batch), rel=1e-5)
    assert_holds_state({name: each.numpy() for name, each in module.state_dict().items()}, eager)
    assert [run.summary["model"] for run in runs] == ["graph", "backward graph"] * 3


def test_inputs_are_mutated_and_results_have_eager_strides_and_aliases():
    def function(x, image):
        x[1:].mul_(2)
        return x.t(), (x + 1).t(), (x - 1)[:1].expand(5, 4), image.relu(), (image * 2).as_strided((2, 3), (1, 2), 1)

    x, image = torch.randn(4, 3).t(), torch.randn(1, 3, 2, 2).to(memory_format=torch.channels_last)
    twin = x.clone()
    found, expected = compiled(function)(x, image), function(twin, image)
    assert_close((x, *found), (twin, *expected), check_stride=True)
    assert found[0].data_ptr() == x.data_ptr()


def test_one_tensor_may_be_two_arguments_and_shapes_may_change():
    function = compiled(lambda x, y, scale: (x - 2 * y) * scale + len(x))
    for rows, scale in ((2, 1.5), (3, 2.5), (5, 2.5)):
        x, y = torch.randn(rows), torch.randn(rows)
        assert_close((function(x, x, scale), function(x, y, scale)), (rows - x * scale, (x - 2 * y) * scale + rows))
