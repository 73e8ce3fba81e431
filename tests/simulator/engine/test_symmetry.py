"""Ranks that are alike are simulated once, and get the times that simulating each of them gives."""

import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npulab
from npulab.profiling.run.selection import select
from tests.support.devices import device_with
from tests.support.effort import examples

MATRIX = "Input(type=f32[64,256])"


def grid(rows, columns):
    """Each rank sums along its row and, beside that, along its column."""
    ranks = np.arange(rows * columns).reshape(rows, columns)
    return npulab.parse_graph(f"""
        x = {MATRIX}
        a = Softmax(x)
        b = AllReduce(a, groups={ranks.tolist()})
        c = Tanh(x)
        d = AllReduce(c, groups={ranks.T.tolist()})
        e = Add(b, d)
        y = AllGather(e, groups={ranks.tolist()})
        return y
    """)


def times(run, rank):
    tasks = select(run).tasks(rank).filter(pc.field("op").is_valid() | pc.field("log_id").is_valid())
    return sorted(zip(*(tasks[key].to_pylist() for key in ("start_ns", "end_ns", "name", "step")), strict=True))


def simulated(run):
    return sorted(set(run.tasks["rank"].to_pylist()))


@st.composite
def faults(draw, ranks):
    rank, factor = st.integers(0, ranks - 1), st.sampled_from([2, 30])
    slow_rank = st.builds("slow-rank:{}:{}".format, rank, factor)
    ends = st.lists(rank, min_size=2, max_size=2, unique=True)
    return draw(st.lists(slow_rank | st.builds("slow-link:{0[0]}-{0[1]}:{1}".format, ends, factor), max_size=2))


@examples(20)
@given(
    st.data(), st.integers(1, 4), st.integers(2, 4), st.sampled_from([2, 3, 8]), st.sampled_from(["910B2", "910_93"])
)
def test_every_rank_gets_the_times_of_a_run_that_simulates_each(data, rows, columns, per_server, base):
    device = device_with(ranks_per_server=per_server) if base == "910B2" else base
    model, chosen = npulab.compile(grid(rows, columns), device=device), data.draw(faults(rows * columns))
    each, few = (npulab.run(model, steps=2, faults=chosen, timing_only=flag) for flag in (False, True))
    assert simulated(each) == list(range(rows * columns))
    assert [times(few, rank) for rank in simulated(each)] == [times(each, rank) for rank in simulated(each)]
    assert (few.summary["step_ns"], few.summary["violations"]) == (each.summary["step_ns"], [])


@pytest.mark.parametrize(
    ("how", "ranks"),
    [({}, [0]), ({"faults": ["slow-rank:11:3"]}, [0, 3, 8, 11]), ({"jitter": 1}, list(range(32)))],
    ids=["alike", "straggler", "jitter"],
)
def test_only_ranks_that_differ_are_simulated(how, ranks):
    assert simulated(npulab.run(grid(4, 8), timing_only=True, **how)) == ranks


def test_a_lost_notify_is_blamed_on_its_own_rank_alone():
    with pytest.raises(npulab.ScheduleError, match=r"the notify of rank 13 in AllReduce 'b'"):
        npulab.run(grid(4, 8), timing_only=True, faults=["lost-notify:13:b"])


def test_a_rank_that_skips_a_collective_is_found_among_many_that_do_not():
    pairs = np.arange(8).reshape(4, 2).tolist()
    summing, idle = (
        npulab.parse_graph(f"x = {MATRIX}\ny = {op}\nreturn y") for op in (f"AllReduce(x, groups={pairs})", "Neg(x)")
    )
    (finding, *_) = npulab.check([summing] * 7 + [idle]).violations
    assert "rank 6 will wait for ever in 'y', which is skipped by rank 7" in finding.message
