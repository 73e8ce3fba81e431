import csv
import random
import subprocess
import sys
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npulab.compiler.build.memory.packing import ByteRequest, pack, peak_load
from npulab.compiler.options import MemoryPolicy

PACKED, BLOCKS, UNSHARED = MemoryPolicy


def on_one_stream(*rows):
    return [ByteRequest.on_one_stream(*row) for row in sorted(rows, key=lambda row: row[1])]


def cut_up(seed, pieces):
    """A full rectangle, 1,024 bytes by 64 positions, cut again and again. So it packs with no waste."""
    rng, rows = random.Random(seed), [(1024, 0, 63)]
    while len(rows) < pieces:
        size, first, last = rows.pop(rng.randrange(len(rows)))
        if rng.random() < 0.5 and size > 1:
            rows += [(part := rng.randrange(1, size), first, last), (size - part, first, last)]
        elif last > first:
            rows += [(size, first, cut := rng.randrange(first, last)), (size, cut + 1, last)]
        else:
            rows.append((size, first, last))
    return on_one_stream(*rows)


def assert_apart(requests, packing):
    assert min(packing.offsets) >= 0
    assert packing.size >= max(offset + each.size for offset, each in zip(packing.offsets, requests, strict=True))
    for (start, one), (other_start, other) in combinations(zip(packing.offsets, requests, strict=True), 2):
        if one.first <= other.last and other.first <= one.last:
            assert start + one.size <= other_start or other_start + other.size <= start


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(0, 20), st.integers(0, 6)), min_size=1, max_size=25))
def test_every_policy_keeps_live_requests_apart_and_packed_is_the_smallest(rows):
    requests = on_one_stream(*((size, first, first + length) for size, first, length in rows))
    packings = [pack(requests, policy, effort=0) for policy in (PACKED, BLOCKS, UNSHARED)]
    for packing in packings:
        assert_apart(requests, packing)
    assert peak_load(requests) <= packings[0].size <= packings[1].size <= packings[2].size


def test_blocks_nests_small_blocks_side_by_side_in_a_large_one_that_is_not_live():
    requests = on_one_stream((100, 0, 0), (60, 1, 2), (40, 1, 2))
    assert pack(requests, BLOCKS, effort=0).size == 100


def test_only_packed_lets_a_tensor_span_two_blocks():
    requests = on_one_stream((60, 0, 0), (60, 0, 0), (100, 1, 1))
    assert [pack(requests, policy, effort=0).size for policy in (PACKED, BLOCKS)] == [120, 160]


def test_the_search_comes_within_half_a_percent_of_a_known_optimum_that_greedy_orders_miss():
    problems = [cut_up(seed, pieces=40) for seed in range(12)]
    missed = [requests for requests in problems if pack(requests, PACKED, effort=0).size > 1.02 * 1024]
    assert len(missed) >= 3
    for requests in missed:
        packing = pack(requests, PACKED, effort=5)
        assert_apart(requests, packing)
        assert packing.size <= 1.005 * 1024
        assert packing == pack(requests, PACKED, effort=5)


@pytest.mark.parametrize("effort", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_the_benchmark_adds_valid_offsets_to_a_real_problem(shared, tmp_path, request, effort):
    problem, solved = shared("packing/A.1048576.csv"), tmp_path / "solved.csv"
    script = request.config.rootpath / "benchmarks" / "packing.py"
    subprocess.run([sys.executable, script, problem, "--out", solved, "--effort", str(effort)], check=True)
    given_rows, rows = (list(csv.DictReader(path.read_text().splitlines())) for path in (problem, solved))
    assert [{key: row[key] for key in given_rows[0]} for row in rows] == given_rows
    boxes = [[int(row[key]) for key in ("lower", "upper", "offset", "size")] for row in rows]
    for (lower, upper, offset, size), (other_lower, other_upper, other_offset, other_size) in combinations(boxes, 2):
        apart = offset + size <= other_offset or other_offset + other_size <= offset
        assert apart or upper <= other_lower or other_upper <= lower
    assert max(offset + size for *_, offset, size in boxes) <= {2: 1.15, 60: 1.05}[effort] * 2**20
