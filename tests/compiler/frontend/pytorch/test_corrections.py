"""The ops that PyTorch's exporter gets wrong or lacks give what eager PyTorch gives."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import npulab
from tests.support.eager import Holding, assert_trains_alike

PLACES = torch.tensor([0, 0, 2, 0])


def mistranslated(_, x):
    blank = torch.full((1, 4, 4), torch.nan)
    return (
        x[0].scatter_reduce(0, PLACES, x[1], "mean"),
        x[0].scatter_reduce(0, PLACES, x[1], "mean", include_self=False),
        functional.avg_pool2d(x[None], 3, 2, 1, ceil_mode=True, divisor_override=5),
        torch.baddbmm(blank, x[None], x[None], beta=0, alpha=2),
        torch.logaddexp(200 * x, x),
        (1e-8 * x).log1p() * 1e8,
        (1e-8 * x).expm1() * 1e8,
        (3 * x).expm1(),
        (x.abs() * 40).to(torch.uint8) << 1,
    )


def test_mistranslated_ops_are_right_through_both_entry_points():
    module, x = Holding(mistranslated), torch.randn(4, 4)
    exported = tuple(map(torch.tensor, npulab.run(module, {"x": x}).outputs.values()))
    assert_close(exported, module(x))
    assert_close(torch.compile(module, backend="npulab")(x), module(x))


def test_truth_values_add_up_and_a_scatter_takes_a_part_of_its_source():
    def function(x):
        return (x > 1) + (x < -1), x[0].scatter_add(0, PLACES[:2], x[1])

    x = torch.randn(4, 4)
    assert_close(torch.compile(function, backend="npulab")(x), function(x))


def test_draws_without_replacement_do_not_repeat():
    draw = torch.compile(lambda odds: (torch.multinomial(odds, 6), torch.randperm(7)), backend="npulab")
    chosen, order = draw(torch.tensor([9.0, 1, 1, 1, 0, 1, 1]))
    assert (sorted(chosen.tolist()), sorted(order.tolist())) == ([0, 1, 2, 3, 5, 6], list(range(7)))


def test_losses_and_rarer_ops_go_back_as_in_autograd():
    def forward(module, x):
        h = module.layer(x)
        loss = functional.cross_entropy(h, torch.tensor([0, -100, 2, 1]), torch.tensor([1.0, 2, 3, 4]))
        pooled = functional.avg_pool2d(h[None], 2, divisor_override=3).squeeze(1).sum()
        mixed = module.pair(h, x) + torch.cdist(h, x) + x.masked_scatter(x > 0, h) + h.diagonal()
        return mixed + h.sort(stable=True).values + loss + pooled

    module = Holding(forward, layer=nn.Linear(4, 4), pair=nn.Bilinear(4, 4, 4))
    assert_trains_alike(module, {"x": torch.randn(4, 4), "target": torch.randn(4, 4)}, lr=0.01)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_attention_for_inference(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    mask = torch.ones(3, 3).triu(1).bool() if norm_first else None

    def function(x):
        return layer(x, mask, padding), *layer.self_attn(x, x, x, padding)

    with torch.no_grad():
        assert_close(torch.compile(function, backend="npulab")(x), function(x))


def test_an_assertion_that_fails_stops_a_compiled_call_and_a_training_step():
    def forward(module, x):
        torch._assert_async(x.min() > 0, "only positive values")
        return module.layer(x)

    module, x = Holding(forward, layer=nn.Linear(2, 2)), torch.ones(2, 2)
    compiled = torch.compile(module, backend="npulab")
    assert_close(compiled(x), module(x))
    for failing in (lambda: compiled(-x), lambda: npulab.train(module, {"x": -x, "target": x})):
        with pytest.raises(npulab.InputError, match="the assertion failed: only positive values"):
            failing()
