import pytest

from tests.support.devices import device_with
from tests.support.schedules import kernel, rules, streams, violations

REGIONS = [(0, "hbm", 0, 1024, "activations", "activations"), (0, "hbm", 1024, 1024, "weights", "weights")]


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        (960, []),
        (16, ["misaligned"]),
        (992, ["out of bounds"]),
        (2048, ["out of bounds"]),
        (-64, ["out of bounds"]),
        (1024, ["write to weights"]),
    ],
)
def test_a_write_must_lie_aligned_in_planned_memory_that_holds_no_weights(place, expected):
    assert rules(streams([kernel("k", writes={"a": place})]), regions=REGIONS) == expected


def test_a_pool_with_no_planned_memory_has_no_room():
    p2p_only = [(0, "p2p", 0, 1024, "activations", "activations")]
    assert rules(streams([kernel("k", writes={"a": 0})]), regions=p2p_only) == ["out of bounds"]


@pytest.mark.parametrize(("in_place", "expected"), [(True, []), (False, ["overlapping operands"])])
def test_an_output_may_overlap_an_input_only_in_place(in_place, expected):
    step = streams([kernel("first", writes={"a": 0}), kernel("second", {"a": 0}, {"b": 32}, in_place=in_place)])
    assert rules(step) == expected


def test_two_outputs_may_never_overlap():
    assert rules(streams([kernel("k", writes={"a": 0, "b": 32}, in_place=True)])) == ["overlapping operands"]


def test_a_collectives_parts_must_fill_adjacent_blocks_in_order():
    def bucket(first, second):
        return streams([kernel("bucket", writes={"a": (first, 1000), "b": (second, 100)}, kind="collective")])

    assert rules(bucket(0, 1536), device=device_with()) == []
    assert rules(bucket(512, 0), device=device_with()) == ["broken group"]
    (finding,) = violations(bucket(0, 2048), device=device_with())
    assert (finding.rule, finding.mend) == ("broken group", "move it to hbm bytes [1536, 1636)")


def test_only_the_counts_of_an_uneven_all_to_all_may_lie_apart_from_what_it_sends():
    def exchange(op):
        made = kernel("first", writes={"rows": 0, "counts": 4096})
        return streams([made, kernel("exchange", {"rows": 0, "counts": 4096}, {"got": 8192}, kind="collective", op=op)])

    assert rules(exchange("AllToAllV"), device=device_with()) == []
    assert rules(exchange("AllToAll"), device=device_with()) == ["broken group"]
