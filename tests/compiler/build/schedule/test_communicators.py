"""Each group of ranks has its own order and stream. No schedule makes ranks wait for each other for ever."""

import random

import numpy as np
import pytest

import npulab
from tests.support.devices import device_with
from tests.support.onnx_models import floats
from tests.support.training import rows_of

SHAPE = (64, 64)
BUILDS = {
    "auto": {},
    "engine": {"streams": "engine"},
    "searched": {"effort": 4},
    "least memory": {"memory_limit": "1.1x"},
}


def graph(*lines, type="f32[64,64]"):
    return npulab.parse_graph("\n".join([f"x = Input(type={type})", *lines]))


def ring(size):
    """Each rank sends to the next before it receives from the last."""
    return [
        graph(
            "h = Neg(x)",
            f"Send(h, source={rank}, target={(rank + 1) % size})",
            f"got = Recv(source={(rank - 1) % size}, target={rank}, shape={SHAPE})",
            "y = Add(got, x)",
            "return y",
        )
        for rank in range(size)
    ]


@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize("size", [2, 3])
def test_sends_that_cross_are_delivered(size, options):
    sent = [floats(*SHAPE, seed=rank) for rank in range(size)]
    run = npulab.run(ring(size), [{"x": x} for x in sent], steps=2, jitter=1, **options)
    for rank, outputs in enumerate(run.rank_outputs):
        np.testing.assert_array_equal(outputs["y"], sent[rank] - sent[rank - 1])
    assert run.summary["violations"] == []


def test_on_one_stream_sends_that_cross_are_a_deadlock():
    with pytest.raises(npulab.ScheduleError, match="deadlock: a wait cycle"):
        npulab.run(ring(2), timing_only=True, streams="single")


GRID = (
    "a = AllReduce(x, groups=((0, 1), (2, 3)), mesh_axis='tp')",
    "b = AllGather(x, groups=((0, 2), (1, 3)), mesh_axis='dp')",
    "c = ReduceScatter(x, groups=((0, 1), (2, 3)), mesh_axis='tp')",
    "return a, b, c",
)


@pytest.mark.parametrize("streams", ["auto", "engine"])
def test_different_groups_overlap_and_one_group_keeps_its_order(streams):
    run = npulab.run([graph(*GRID, type="f16[4096,4096]")] * 4, timing_only=True, streams=streams)
    a, b, c = (rows_of(run, name=name, kind="collective")[0] for name in "abc")
    assert max(a["start_ns"], b["start_ns"]) < min(a["end_ns"], b["end_ns"])
    assert a["end_ns"] <= c["start_ns"]
    assert a["stream"] == c["stream"] != b["stream"]
    assert [(row["exchange"], row["axis"], row["dtype"], row["elements"]) for row in (a, b, c)] == [
        ("all_reduce", "tp", "f16", 4096 * 4096),
        ("all_gather", "dp", "f16", 2 * 4096 * 4096),
        ("reduce_scatter", "tp", "f16", 4096 * 4096),
    ]


def test_groups_share_a_stream_on_a_device_that_has_few():
    run = npulab.run([graph(*GRID)] * 4, timing_only=True, device=device_with(streams=2))
    assert run.summary["violations"] == []


def test_a_receive_is_not_posted_before_the_send_that_precedes_it():
    first = graph("h = MatMul(x, x)", "Send(h, source=0, target=1)", f"y = Recv(source=1, target=0, shape={SHAPE})")
    second = graph(f"h = Recv(source=0, target=1, shape={SHAPE})", "Send(h, source=1, target=0)")
    run = npulab.run([first, second], timing_only=True)
    assert rows_of(run, name="y", kind="notify_record")[0]["start_ns"] >= rows_of(run, name="h")[0]["end_ns"]


def test_a_gradient_travels_along_the_axis_of_its_collective_and_a_bucket_along_dp():
    model = graph(
        "w = Constant(weight=f32[64,64](0.1), name='w')",
        "h = MatMul(x, w)",
        "y = AllGather(h, groups=((0, 1), (2, 3)), mesh_axis='tp')",
        "return y",
    )
    run = npulab.train(model, ranks=4, data_parallel=[[0, 2], [1, 3]], timing_only=True)
    assert [(row["exchange"], row["axis"], row["phase"]) for row in rows_of(run, kind="collective")] == [
        ("all_gather", "tp", "forward"),
        ("reduce_scatter", "tp", "backward"),
        ("all_reduce", "dp", "backward"),
    ]


def random_ranks(rng, ranks=3):
    """Graphs that NumPy can run line by line, with mailboxes for their sends, and what it gives for each rank."""
    inputs = [floats(*SHAPE, seed=rank) / 16 for rank in range(ranks)]
    lines, held = [[] for _ in inputs], [{"x": x} for x in inputs]
    mail = {(a, b): [] for a in range(ranks) for b in range(ranks) if a != b}

    def add(rank, call, value):
        name = f"v{len(held[rank])}"
        lines[rank].append(f"{name} = {call}")
        held[rank][name] = value

    def pick(rank):
        return rng.choice(list(held[rank].items()))

    def receive(source, target):
        add(target, f"Recv(source={source}, target={target}, shape={SHAPE})", mail[source, target].pop(0))

    for _ in range(30):
        one, other = rng.sample(range(ranks), 2)
        (a, first), (b, second) = pick(one), pick(one)
        match rng.choice(["product", "tanh", "send", "send", "receive", "reduce"]):
            case "product":
                add(one, f"MatMul({a}, {b})", first @ second)
            case "tanh":
                add(one, f"Tanh({a})", np.tanh(first))
            case "send":
                lines[one].append(f"Send({a}, source={one}, target={other})")
                mail[one, other].append(first)
            case "receive" if mail[one, other]:
                receive(one, other)
            case "reduce" if not mail[one, other]:
                c, third = pick(other)
                for rank, name in ((one, a), (other, c)):
                    add(rank, f"AllReduce({name}, groups=(({one}, {other}),))", first + third)
    for pair, letters in mail.items():
        while letters:
            receive(*pair)
    return [graph(*own, f"return {', '.join(values)}") for own, values in zip(lines, held, strict=True)], inputs, held


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 100))])
def test_ranks_that_could_run_line_by_line_never_deadlock(seed):
    models, inputs, expected = random_ranks(random.Random(seed))
    options = list(BUILDS.values())[seed % len(BUILDS)]
    run = npulab.run(models, [{"x": x} for x in inputs], jitter=seed, **options)
    assert run.summary["violations"] == []
    for outputs, values in zip(run.rank_outputs, expected, strict=True):
        for name, value in values.items():
            np.testing.assert_allclose(outputs[name], value, atol=1e-4)
