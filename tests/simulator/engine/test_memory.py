"""Pools, and the real bytes that tasks move."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npulab.simulator.engine.chip import Chip
from npulab.simulator.engine.memory import Pools
from npulab.simulator.errors import InputError, ScheduleError
from npulab.simulator.program.tasks import CopyTask, Memset, Pool, Record, Signal, Wait
from tests.support.devices import device_with
from tests.support.machine import REGION_BYTES, STATE, cell, kernel, load, play

HBM, P2P, HOST = Pool.HBM, Pool.P2P, Pool.HOST
SMALL = device_with(hbm_bytes=4096, p2p_bytes=1024, host_bytes=2048)
X, Y, RESULT = cell(0, 2), cell(512, 2), cell(0, 2, region=STATE)


def copy(source, target):
    return CopyTask(name="copy", op="Copy", reads=(source,), writes=(target,))


@pytest.mark.parametrize(
    ("held", "pool", "message"),
    [
        ({HBM: 4096}, HBM, "needs 4.50 KiB of HBM, but 910B2 has 4.00 KiB"),
        ({P2P: 1024}, P2P, "needs 1.50 KiB of P2P memory, but 910B2 has 1.00 KiB"),
        ({HOST: 2048, HBM: 4096}, HOST, "needs 2.50 KiB of host memory, but 910B2 has 2.00 KiB"),
        ({P2P: 1024, HBM: 3072}, HBM, "needs 4.50 KiB of HBM"),
        ({HBM: 4096}, P2P, "needs 4.50 KiB of HBM"),
    ],
)
def test_a_pool_can_be_filled_and_then_refuses_one_more_byte(held, pool, message):
    pools = Pools(SMALL)
    for each, size in held.items():
        pools.allocate(each, size)
    with pytest.raises(InputError, match=message):
        pools.allocate(pool, 1)
    assert pools.used == dict.fromkeys(Pool, 0) | held


def test_a_shortage_too_small_to_show_in_round_figures_is_given_in_bytes():
    with pytest.raises(InputError, match="needs 1,073,742,336 bytes of HBM, but 910B2 has 1,073,741,824 bytes"):
        Pools(device_with(hbm_bytes=1 << 30)).allocate(HBM, (1 << 30) + 1)


def test_a_freed_gap_is_used_again_by_what_fits_in_it():
    pools = Pools(SMALL)
    _, middle, _ = (pools.allocate(HBM, 512) for _ in range(3))
    pools.free(middle)
    assert [pools.allocate(HBM, size).address for size in (1024, 100)] == [1536, 512]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5000)), max_size=40))
def test_live_allocations_are_aligned_and_never_overlap(requests):
    pools, live = Pools(device_with()), []
    for frees, number in requests:
        if frees and live:
            pools.free(live.pop(number % len(live)))
        else:
            live.append(pools.allocate(HBM, number))
    ranges = sorted((each.address, each.address + each.size) for each in live if each.size)
    assert all(end <= start for (_, end), (start, _) in pairwise(ranges))
    assert all(start % 512 == 0 for start, _ in ranges)
    assert pools.used[HBM] == sum(end - start for start, end in ranges)


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"hbm_bytes": REGION_BYTES}, "out of memory"),
        ({"streams": 1}, "needs 2 streams"),
        ({"events": 2}, "needs 3 events"),
        ({"notifies": 3}, "needs 4 notifies"),
    ],
)
def test_a_program_that_cannot_be_loaded_reserves_nothing(figures, message):
    chip = Chip(device_with(**figures))
    with pytest.raises(InputError, match=message):
        load([], [], chip=chip, events=3, notifies=4)
    assert (chip.reserved.total(), sum(chip.pools.used.values())) == (0, 0)


def test_an_operand_is_the_bytes_at_its_address_whatever_was_stored_there():
    loaded = load([kernel("one", writes=(cell(0, dtype="float32"),)), copy(cell(2, 2, dtype="uint8"), RESULT)])
    play(loaded, arithmetic={"one": lambda: [1.0]})
    assert loaded.view(RESULT).tolist() == [0x80, 0x3F]


def test_activations_are_poisoned_before_each_step():
    loaded = load([copy(X, RESULT), kernel("late", writes=(X,))])
    play(loaded, steps=2, arithmetic={"late": lambda: [[1, 2]]})
    assert loaded.view(RESULT).tobytes() == b"\xff" * 8


def test_a_memset_clears_its_bytes_and_no_others():
    loaded = load([Memset(name="clear", op="Clear", writes=(cell(4, 2),))])
    play(loaded, arithmetic={})
    assert loaded.view(cell(0, 4)).tolist() == [-1, 0, 0, -1]


@pytest.mark.parametrize(
    ("ahead", "seen"),
    [([Wait(Signal.EVENT, 0)], [1, 2]), ([kernel("delay", 9)], [-1, -1])],
    ids=["after its end", "just before its end"],
)
def test_a_kernel_stores_its_results_only_when_it_ends(ahead, seen):
    reader = kernel("read", 5, reads=(X,), writes=(RESULT,))
    loaded = load([kernel("write", 10, writes=(X,)), Record(Signal.EVENT, 0)], [*ahead, reader])
    play(loaded, arithmetic={"write": lambda: [[1, 2]], "delay": tuple, "read": lambda x: [x]})
    assert loaded.view(RESULT).tolist() == seen


def test_a_kernel_reads_its_operands_when_it_gets_its_cores():
    writer, reader = kernel("write", 10, writes=(X,)), kernel("read", reads=(X,), writes=(RESULT,))
    loaded = load([writer], [reader], chip=Chip(device_with(vector=1)))
    play(loaded, arithmetic={"write": lambda: [[1, 2]], "read": lambda x: [x]})
    assert loaded.view(RESULT).tolist() == [1, 2]


def test_results_are_rounded_to_their_storage_dtype():
    half = cell(0, dtype="float16")
    loaded = load([kernel("k", writes=(half,))])
    play(loaded, arithmetic={"k": lambda: [np.float32(2049)]})
    assert loaded.view(half) == 2048


def test_an_access_outside_the_planned_memory_is_a_fault():
    with pytest.raises(ScheduleError, match=r"hbm bytes \[1020, 1028\) lie outside the planned memory"):
        play(load([copy(cell(REGION_BYTES - 4, 2), Y)]), arithmetic={})


def test_an_output_over_its_own_input_is_a_fault_unless_it_is_declared_in_place():
    with pytest.raises(ScheduleError, match="'k' writes 'at 4' over its own input 'at 0'"):
        play(load([kernel("k", reads=(X,), writes=(cell(4, 2),))]), arithmetic={})
    loaded = load([kernel("k", reads=(X,), writes=(X,), in_place=(0,))])
    play(loaded, arithmetic={"k": lambda x: [x + 3]})
    assert loaded.view(X).tolist() == [2, 2]
