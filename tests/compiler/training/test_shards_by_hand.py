"""One model on several ranks is a replica, unless its own collectives show it to be a tensor-parallel shard."""

import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model


def trained(exchange, **options):
    text = f"g (float[4, 8] x) => (float[A, B] y) {{ p = MatMul(x, w)  {exchange} }}"
    return npulab.train(onnx_model(text, w=floats(8, 8)), ranks=2, timing_only=True, **options)


@pytest.mark.parametrize(
    "exchange",
    [
        "[joined] y = npulab.AllReduce<groups=[0, 1]>(p)",
        "r = Relu(p)  t = Transpose(r)  [joined] y = npulab.AllGather<groups=[0, 1]>(t)",
    ],
)
def test_a_shard_is_refused_until_its_replicas_are_named(exchange):
    with pytest.raises(npulab.InputError, match=r"'joined' joins a layer's results over ranks \[0, 1\]"):
        trained(exchange)
    names = trained(exchange, data_parallel=[[0], [1]]).tasks["name"].to_pylist()
    assert ("joined" in names, "bucket 0" in names) == (True, False)


@pytest.mark.parametrize(
    "exchange",
    [
        "y = npulab.AllGather<groups=[0, 1]>(p)",
        "m = ReduceMean(p)  s = npulab.AllReduce<groups=[0, 1]>(m)  y = Sub(p, s)",
    ],
)
def test_replicas_may_gather_their_samples_and_sum_their_statistics(exchange):
    assert "bucket 0" in trained(exchange).tasks["name"].to_pylist()
