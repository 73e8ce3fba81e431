"""What `--streams auto` makes of a graph."""

from itertools import pairwise

import pytest

import npulab
from tests.support.builds import lanes
from tests.support.devices import device_with
from tests.support.streams import compiled, step_ns, waits, wide

CUBE_BESIDE_VECTOR = """
    x = Input(type=f16[2048,2048])
    m = MatMul(x, x)
    v = Erf(x)
    n = MatMul(m, x)
    w = Erf(v)
    y = Add(n, w)
    return y
"""
LATE_COLLECTIVE = """
    x = Input(type=f16[2048,2048])
    z = Input(type=f16[1024,1024])
    m = MatMul(x, x)
    n = MatMul(m, x)
    g = MatMul(z, z)
    r = AllReduce(g, groups=((0, 1),))
    return n, r
"""


def forks(count):
    """A chain of modules, each a short branch and then a long one, which is the main chain `m`."""
    lines = ["m0_6 = Input(type=f32[256])"]
    for n in range(1, count + 1):
        lines += [f"s{n}_{k} = Tanh({f's{n}_{k - 1}' if k else f'm{n - 1}_6'})" for k in range(4)]
        lines += [f"m{n}_{k} = Tanh({f'm{n}_{k - 1}' if k else f'm{n - 1}_6'})" for k in range(6)]
        lines.append(f"m{n}_6 = Add(s{n}_3, m{n}_5)")
    return "\n".join([*lines, f"return m{count}_6"])


def test_cube_and_vector_branches_share_a_stream_by_engine_and_overlap_with_auto():
    engine, auto = (compiled(CUBE_BESIDE_VECTOR, policy) for policy in ("engine", "auto"))
    assert lanes(engine) == [["m", "v", "n", "w", "y"]]
    assert sorted([name for name in lane if name != "y"] for lane in lanes(auto)) == [["m", "n"], ["v", "w"]]
    assert step_ns(auto) < step_ns(engine)


def test_an_alternating_chain_stays_on_one_stream():
    text = "x = Input(type=f16[512,512])\na = MatMul(x, x)\nb = Erf(a)\nc = MatMul(b, x)\nd = Erf(c)\nreturn d"
    assert lanes(compiled(text)) == [["a", "b", "c", "d"]]


def test_the_main_chain_stays_on_stream_0_and_the_side_branches_share_one_stream_and_two_events():
    model = compiled(forks(5))
    assert [{name[0] for name in lane} for lane in lanes(model)] == [{"m"}, {"s"}]
    assert (len(waits(model)), model.counts["events"]) == (10, 2)


def test_what_a_collective_needs_runs_first_so_that_other_work_hides_it():
    engine, auto = (compiled(LATE_COLLECTIVE, policy) for policy in ("engine", "auto"))
    started = {row["name"]: row["start_ns"] for row in npulab.run(auto, timing_only=True).tasks.to_pylist()}
    assert started["g"] <= started["m"]
    assert step_ns(auto) < step_ns(engine)


def test_a_collective_that_nothing_can_overlap_takes_no_stream():
    text = "x = Input(type=f32[64])\na = Relu(x)\nr = AllReduce(a, groups=((0, 1),))\nu = Neg(r)\nreturn u"
    assert lanes(compiled(text)) == [["a", "r", "u"]]


@pytest.mark.parametrize("seed", range(2))
def test_a_wide_graph_of_small_kernels_takes_many_streams_and_under_half_the_time(seed):
    engine, auto = (compiled(wide(10, 16, seed), policy) for policy in ("engine", "auto"))
    assert auto.counts["streams"] > 4
    assert 2 * step_ns(auto) < step_ns(engine)


def test_streams_that_cost_more_than_they_save_are_not_used():
    assert compiled(wide(4, 8), device=device_with(event_record_ns=1_000_000)).counts["streams"] == 1


@pytest.mark.parametrize(("limits", "directives"), [({"streams": 3}, {}), ({}, {"max_streams": 3})])
def test_it_keeps_to_the_streams_that_the_device_has_and_the_user_allows(limits, directives):
    assert compiled(wide(6, 16), device=device_with(**limits), **directives).counts["streams"] == 3


def test_it_spreads_what_has_no_label_around_what_has():
    model = compiled(wide(6, 16), labels={"v3_*": "layer"})
    assert sorted(f"v3_{place}" for place in range(16)) in map(sorted, lanes(model))
    assert model.counts["streams"] > 2


def test_more_effort_is_never_slower_and_enough_of_it_is_faster():
    times = [step_ns(compiled(wide(6, 6), effort=effort)) for effort in (0, 1, 2, 5, 30)]
    assert all(more <= less for less, more in pairwise(times))
    assert times[-1] < times[0]


def test_the_same_effort_gives_the_same_program():
    first, second = (compiled(wide(6, 6), effort=5).program for _ in range(2))
    assert first == second
