from itertools import pairwise

import pytest

import npulab
from tests.support.onnx_models import LIGHT_NETWORKS
from tests.support.training import mark_times, mlp, rows_of, writes_of

WIDTH = 512
"""A layer's gradients are 1 MiB and 2 KiB, so 2 MiB buckets take two layers each."""


def eight_layers(bucket_mb=2, **options):
    shapes = {"x": (4096, WIDTH)}
    return npulab.train(mlp(8, WIDTH), ranks=2, bucket_mb=bucket_mb, input_shapes=shapes, timing_only=True, **options)


@pytest.fixture(scope="module")
def serial():
    return eight_layers(streams="single")


@pytest.fixture(scope="module", params=["auto", "engine"])
def overlapped(request):
    return eight_layers(streams=request.param)


def test_reduces_are_numbered_from_10000_as_they_run(overlapped):
    assert [log_id for log_id in mark_times(overlapped) if 10_000 <= log_id < 20_000] == list(range(10_000, 10_008))


def test_the_first_reduce_starts_before_the_backward_pass_ends_and_the_last_after(overlapped):
    times = mark_times(overlapped)
    assert times[10_000] < times[3] <= times[10_006]


def test_reduces_have_a_stream_to_themselves(overlapped):
    (stream,) = {row["stream"] for row in rows_of(overlapped, op="AllReduce")}
    assert rows_of(overlapped, stream=stream, kind="kernel") == []


def test_overlap_shortens_the_step(overlapped, serial):
    assert overlapped.summary["step_bound_ns"] <= overlapped.summary["step_ns"][0] < serial.summary["step_ns"][0]
    assert min(overlapped.steps["hidden_ns"].to_pylist()) > 0
    assert overlapped.summary["violations"] == []


def test_one_stream_hides_nothing(serial):
    for step in serial.steps.to_pylist():
        assert (step["hidden_ns"], step["exposed_ns"]) == (0, sum(step["reduce_ns"]))


def test_buckets_take_gradients_in_the_order_they_become_ready(overlapped):
    held = [
        [write["tensor"].split("/")[0] for write in writes_of(overlapped, reduce)]
        for reduce in rows_of(overlapped, op="AllReduce")
    ]
    assert held == [[f"b{n}", f"w{n}", f"b{n - 1}", f"w{n - 1}"] for n in (7, 5, 3, 1)]


def test_a_bucket_is_one_run_of_padded_blocks_in_p2p_memory(overlapped):
    for reduce in rows_of(overlapped, op="AllReduce"):
        writes = writes_of(overlapped, reduce)
        assert {write["pool"] for write in writes} == {"p2p"}
        assert [b["address"] - a["address"] - a["size"] for a, b in pairwise(writes)] == [512] * 3


def test_gradients_are_written_straight_into_their_buckets(overlapped):
    assert {row["op"] for row in rows_of(overlapped, kind="copy")} == {"HostCopy", "GetNext"}


@pytest.mark.parametrize(("bucket_mb", "reduces"), [(0, 16), (1, 8), (1 + 2 / 1024, 8), (2.5, 3), (1e300, 1)])
def test_a_bucket_closes_on_reaching_its_size(bucket_mb, reduces):
    assert len(rows_of(eight_layers(bucket_mb, streams="single"), op="AllReduce")) == reduces


def test_one_rank_reduces_nothing():
    assert rows_of(npulab.train(mlp(), input_shapes={"x": (2, 8)}), kind="collective") == []


def test_resnet50_reduces_each_of_its_parameters_once_on_eight_ranks():
    run = npulab.train(LIGHT_NETWORKS / "light_resnet50.onnx", ranks=8, timing_only=True)
    parameters = 25_557_032  # as torchvision counts them
    parameters += 64 * 13 * 7 * 7  # FRACTAL_Z pads the first filters' 3 channels to 16
    for rank in range(8):
        writes = [write for reduce in rows_of(run, rank, op="AllReduce") for write in writes_of(run, reduce)]
        assert sum(write["size"] for write in writes) == 4 * parameters
    assert run.summary["violations"] == []
