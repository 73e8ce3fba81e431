from dataclasses import replace

import pytest

from npulab.profiling.checker import check_trace
from tests.support.schedules import kernel, record, rules, streams, trace_of, violations, wait

WRITE_A, READ_A = kernel("write a", writes={"a": 0}), kernel("read a", {"a": 0})


def test_a_read_that_waits_for_its_write_passes():
    assert rules(streams([WRITE_A, record(0)], [wait(0), READ_A])) == []


def test_order_carries_through_a_third_stream():
    assert rules(streams([WRITE_A, record(0)], [wait(0), record(1)], [wait(1), READ_A])) == []


def test_a_race_names_both_tasks_their_streams_the_tensor_the_bytes_and_the_mend():
    (finding,) = violations(streams([WRITE_A], [kernel("read a", {"a": (32, 32)})]))
    assert str(finding) == (
        "race: 'write a' (stream 0) writes 'a' and 'read a' (stream 1) reads 'a' at hbm bytes [32, 64), "
        "in either order\n  mend: a wait for 'write a' before 'read a'"
    )
    assert [(site.name, site.stream) for site in finding.tasks] == [("write a", 0), ("read a", 1)]
    assert (finding.tensor, finding.bytes) == ("a", ("hbm", 32, 64))


def test_a_race_is_found_where_the_recorded_times_hid_it():
    trace = trace_of([streams([WRITE_A], [READ_A])])
    tasks = trace.tasks
    for column, times in (("start_ns", [0, 9000]), ("end_ns", [10, 9010])):
        tasks = tasks.set_column(tasks.column_names.index(column), column, [times])
    assert [finding.rule for finding in check_trace(replace(trace, tasks=tasks)).violations] == ["race"]


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(streams([WRITE_A], [kernel("write b", writes={"b": 32})]), id="two writes"),
        pytest.param(
            streams([WRITE_A, record(0), READ_A], [wait(0), kernel("write b", writes={"b": 0})]), id="reuse too early"
        ),
        pytest.param(streams([record(0), WRITE_A], [wait(0), READ_A]), id="record ahead of the write"),
        pytest.param(streams([WRITE_A, record(0)], [READ_A, wait(0)]), id="wait behind the read"),
        pytest.param(
            streams(
                [WRITE_A, record(0), READ_A, kernel("write b", writes={"b": 0})], [wait(0), kernel("other", {"a": 0})]
            ),
            id="one of two readers is not waited for",
        ),
    ],
)
def test_unordered_accesses_race(step):
    assert rules(step) == ["race"]


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(streams([WRITE_A, record(0), READ_A], [wait(0), READ_A]), id="two reads"),
        pytest.param(streams([WRITE_A], [kernel("write b", writes={"b": 64})]), id="adjacent bytes"),
        pytest.param(streams([WRITE_A]) | streams([WRITE_A], rank=1), id="one address on two ranks"),
        pytest.param(streams([WRITE_A], [kernel("nothing", writes={"b": (32, 0)})]), id="an empty write"),
    ],
)
def test_accesses_that_share_no_written_byte_do_not_race(step):
    assert rules(step) == []


def test_a_read_of_bytes_that_were_never_written_is_found():
    (finding,) = violations(streams([WRITE_A, kernel("read a", {"a": (0, 96)})]))
    assert (finding.rule, finding.tensor, finding.bytes) == ("unwritten read", "a", ("hbm", 64, 96))


def test_a_read_ahead_of_its_write_is_told_to_move():
    (finding,) = violations(streams([READ_A, WRITE_A]))
    assert (finding.rule, finding.mend) == ("unwritten read", "move 'write a' ahead of 'read a'")


def test_a_read_of_what_another_tensor_overwrote_names_the_culprit():
    (finding,) = violations(streams([WRITE_A, kernel("write b", writes={"b": 32}), READ_A]))
    assert (finding.rule, finding.bytes) == ("overwritten read", ("hbm", 32, 64))
    assert [site.name for site in finding.tasks] == ["read a", "write b"]
    assert finding.mend == "keep 'b' and 'a' apart in memory"


def test_a_tensor_may_be_written_in_parts():
    halves = kernel("low", writes={"a": (0, 32)}), kernel("high", writes={"a": (32, 32)})
    assert rules(streams([*halves, READ_A])) == []
    assert rules(streams([halves[0], READ_A], [halves[1]])) == ["race"]


def test_what_was_loaded_may_be_read():
    assert rules(streams([READ_A]), preloaded=[(0, "hbm", 0, 64, "a")]) == []
    assert rules(streams([READ_A])) == ["unwritten read"]


def test_an_accumulator_must_be_cleared():
    add = kernel("add", {"zeros": 0}, {"sum": 0}, in_place=True)
    assert rules(streams([kernel("clear", writes={"zeros": 0}, kind="memset"), add])) == []
    (finding,) = violations(streams([add]))
    assert (finding.rule, finding.mend) == ("uncleared accumulator", "a memset of those bytes before 'add'")


def test_a_control_edge_must_be_ordered_though_it_carries_no_bytes():
    first, second, edges = kernel("first"), kernel("second"), [(0, "first", "second")]
    assert rules(streams([first, record(0)], [wait(0), second]), edges=edges) == []
    assert rules(streams([first], [second]), edges=edges) == ["unordered edge"]
    assert rules(streams([second, first]), edges=edges) == ["unordered edge"]


def test_the_next_step_may_not_overwrite_what_this_one_still_reads():
    def step(number, joined):
        write, read = kernel("write", writes={f"a@{number}": 0}), kernel("read", {f"a@{number}": 0})
        return streams(
            [write, record(2 * number), *[wait(9)] * joined], [wait(2 * number), read, *[record(9)] * joined]
        )

    assert rules(step(0, joined=True), step(1, joined=True)) == []
    (finding,) = violations(step(0, joined=False), step(1, joined=False))
    assert [(site.name, site.step) for site in finding.tasks] == [("read", 0), ("write", 1)]


def test_many_races_that_one_wait_would_mend_are_one_finding():
    writes = [kernel(f"write {n}", writes={f"t{n}": 64 * n}) for n in range(5)]
    reads = [kernel(f"read {n}", {f"t{n}": 64 * n}) for n in reversed(range(5))]
    (finding,) = violations(streams(writes, reads))
    assert (finding.mend, finding.count) == ("a wait for 'write 4' before 'read 4'", 5)
    assert rules(streams([*writes, record(0)], [wait(0), *reads])) == []


def test_races_with_two_causes_are_two_findings():
    write_b, read_b = kernel("write b", writes={"b": 64}), kernel("read b", {"b": 64})
    assert rules(streams([WRITE_A], [READ_A], [write_b], [read_b])) == ["race", "race"]
