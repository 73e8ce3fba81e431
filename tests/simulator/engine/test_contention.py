"""Streams compete for cores and for bandwidth. Every time here is worked out by hand."""

import pytest
import simpy
from hypothesis import given
from hypothesis import strategies as st

from npulab.simulator.engine.bandwidth import Bandwidth
from npulab.simulator.engine.chip import Chip
from npulab.simulator.engine.conditions import Conditions
from npulab.simulator.program.work import Demand, Engine
from tests.support.devices import device_with
from tests.support.machine import FREE_SYNC, kernel, load, play, spans


def on_four_cores(*streams, **how):
    return spans(play(load(*streams, chip=Chip(device_with(vector=4, cube=4, **FREE_SYNC))), **how))


def finish_times(*flows):
    """Each flow is its start, its duration alone, and the fraction that it then takes of each channel."""
    env = simpy.Environment()
    bandwidth = Bandwidth(env)

    def flow(start, duration, shares):
        yield env.timeout(start)
        loads = tuple((channel, share * duration) for channel, share in shares.items())
        yield from bandwidth.run(Demand(duration, Engine.COPY, loads=loads))
        return env.now

    processes = [env.process(flow(*each)) for each in flows]
    env.run()
    return [process.value for process in processes]


@pytest.mark.parametrize(
    ("second", "span"),
    [
        (kernel("b", 10, cores=1), (0, 10)),
        (kernel("b", 10, cores=2), (10, 20)),
        (kernel("b", 10, cores=4, engine=Engine.CUBE), (0, 10)),
    ],
    ids=["fits beside it", "needs its cores", "other engine"],
)
def test_a_second_stream_helps_only_where_cores_were_idle(second, span):
    assert on_four_cores([kernel("a", 10, cores=3)], [second]) == {"a": (0, 10), "b": span}


def test_a_small_kernel_does_not_overtake_a_large_one_that_came_first():
    times = on_four_cores(
        [kernel("holder", 10, cores=3)],
        [kernel("delay 2", 2, engine=Engine.CUBE), kernel("small", 1, cores=1)],
        [kernel("delay 1", 1, engine=Engine.CUBE), kernel("large", 5, cores=4)],
    )
    assert (times["large"], times["small"]) == ((10, 15), (15, 16))


def test_all_waiting_kernels_that_fit_start_when_cores_come_free():
    times = on_four_cores([kernel("a", 10, cores=4)], *([kernel(name, 5, cores=2)] for name in "bcd"))
    assert times == {"a": (0, 10), "b": (10, 15), "c": (10, 15), "d": (15, 20)}


def test_kernels_on_different_engines_still_share_the_memory():
    times = on_four_cores([kernel("a", 10, memory=1)], [kernel("b", 10, memory=1, engine=Engine.CUBE)])
    assert times == {"a": (0, 20), "b": (0, 20)}


@pytest.mark.parametrize(
    ("flows", "ends"),
    [
        pytest.param([(0, 100, {"m": 1})], [100], id="alone"),
        pytest.param([(0, 100, {"m": 0.5}), (0, 100, {"m": 0.5})], [100, 100], id="enough for both"),
        pytest.param([(0, 100, {"m": 1})] * 3, [300] * 3, id="equal thirds"),
        # Half speed until 200, when the first is done and the second has 200 left.
        pytest.param([(0, 100, {"m": 1}), (0, 300, {"m": 1})], [200, 400], id="the survivor speeds up"),
        # The first has 60 left at 40, which takes 120. The second then has 40 left.
        pytest.param([(0, 100, {"m": 1}), (40, 100, {"m": 1})], [160, 200], id="a newcomer slows it down"),
        # The greedy one gets 0.8 for 100, and so has 20 left.
        pytest.param([(0, 100, {"m": 0.2}), (0, 100, {"m": 1})], [100, 120], id="a modest user is served in full"),
        # The greedy two get 0.4 each for 100, and then 0.5 each for their last 60.
        pytest.param([(0, 100, {"m": 0.2}), *[(0, 100, {"m": 1})] * 2], [100, 220, 220], id="the rest is split evenly"),
        pytest.param([(0, 100, {"m": 1}), (0, 100, {"link": 1})], [100, 100], id="separate channels"),
        pytest.param([(0, 100, {"m": 0.1, "link": 1})] * 2, [200, 200], id="the slowest channel sets the pace"),
        pytest.param([(0, 100, {"m": 1}), (100, 100, {"m": 1})], [100, 200], id="one starts as the other ends"),
        pytest.param([(0, 100, {}), (0, 100, {"m": 1})], [100, 100], id="no bytes"),
    ],
)
def test_bandwidth_is_shared_fairly(flows, ends):
    assert finish_times(*flows) == ends


@given(st.lists(st.tuples(st.integers(1, 10**9), st.floats(0, 1)), min_size=1, max_size=8))
def test_flows_never_beat_their_own_time_or_the_channel_and_never_lose_to_taking_turns(flows):
    ends = finish_times(*((0, duration, {"m": share}) for duration, share in flows))
    assert all(isinstance(end, int) and end >= duration for end, (duration, _) in zip(ends, flows, strict=True))
    bytes_time, in_turn = sum(duration * share for duration, share in flows), sum(duration for duration, _ in flows)
    assert int(bytes_time) <= max(ends) <= in_turn + len(flows)  # each end is rounded up to a whole nanosecond


def test_jitter_only_stretches_and_follows_its_seed():
    def durations(seed):
        times = on_four_cores([kernel(name, 10) for name in "abc"], conditions=Conditions(jitter=seed))
        return [end - start for start, end in times.values()]

    assert durations(0) == durations(0) != durations(1)
    assert min(durations(0) + durations(1)) > 10
