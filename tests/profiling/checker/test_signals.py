from tests.support.schedules import kernel, record, rules, streams, violations, wait


def collective(name, group=0, sequence=0, size=64):
    return kernel(
        name, writes={name: (1024 * (group + 4 * sequence), size)}, kind="collective", group=group, sequence=sequence
    )


def test_a_wait_that_nothing_releases_is_one_finding_however_many_streams_it_holds_up():
    (finding,) = violations(streams([wait(0), record(1)], [wait(1), record(2)], [wait(2)]))
    assert finding.rule == "deadlock"
    assert finding.message == "stream 0 waits for event 'e0' in step 0, and nothing is left to release it"


def test_one_record_releases_one_wait():
    assert rules(streams([record(0)], [wait(0)], [wait(0)])) == ["deadlock"]


def test_a_wait_cycle_is_spelled_out():
    (finding,) = violations(streams([wait(0), record(1)], [wait(1), record(0)], [kernel("bystander")]))
    assert "a wait cycle" in finding.message
    assert [(site.name, site.stream) for site in finding.tasks] == [("e0", 0), ("e1", 1)]


def test_an_id_may_be_used_again_once_its_wait_has_passed():
    assert rules(streams([record(0), wait(1), record(0)], [wait(0), record(1), wait(0)])) == []


def test_a_second_record_can_be_lost_if_the_first_may_still_be_set():
    assert rules(streams([record(0), record(0)], [wait(0), wait(0)])) == ["lost signal"]


def test_a_second_wait_can_steal_the_first_record():
    assert rules(streams([record(0), wait(1), record(0)], [wait(0), record(1)], [wait(0)])) == ["stolen signal"]
    assert rules(streams([record(0), wait(1), record(0), record(2)], [wait(0), record(1)], [wait(2), wait(0)])) == []


def test_a_notify_may_never_be_recorded_while_it_is_set():
    assert rules(streams([record(0, "notify"), record(0, "notify")], [wait(0, "notify")])) == ["lost signal"]


def test_a_spare_record_of_an_event_matters_only_if_the_steps_go_on():
    step = streams([record(0), record(0)], [wait(0)])
    assert rules(step) == []
    assert rules(step, endless=True) == ["lost signal"]


def test_a_wait_is_sure_of_neither_of_two_unordered_records():
    assert rules(streams([record(0)], [record(0)], [wait(0)])) == ["lost signal"]


def test_a_collective_orders_what_came_before_it_on_every_rank():
    first = streams([collective("sum"), wait(0, "notify")])
    assert rules(first | streams([record(0, "notify"), collective("sum")], rank=1)) == []
    first = streams([wait(0, "notify"), collective("sum")])
    assert rules(first | streams([collective("sum"), record(0, "notify")], rank=1)) == ["deadlock"]


def test_a_skipped_collective_names_who_waits_and_who_skips():
    step = streams([collective("sum")]) | streams([kernel("other")], rank=1)
    (finding,) = violations(step, groups=[(0, 0), (0, 1)])
    assert finding.message == "rank 0 will wait for ever in 'sum', which is skipped by rank 1"


def test_ranks_must_agree_on_a_collectives_size():
    (finding,) = violations(streams([collective("sum")]) | streams([collective("sum", size=128)], rank=1))
    assert finding.rule == "mismatched collective"
    assert "rank 0 in 'sum' (64 bytes), but rank 1 in 'sum' (128 bytes)" in finding.message


def test_two_groups_entered_in_opposite_orders_are_a_cycle():
    a, b = collective("a", group=0), collective("b", group=1)
    (finding,) = violations(streams([a, b]) | streams([b, a], rank=1))
    assert finding.mend == "enter the collectives in the same order on every rank"
    assert {(site.rank, site.name) for site in finding.tasks} == {(0, "a"), (1, "b")}


def test_one_groups_collectives_need_an_order_on_each_rank():
    a, b = collective("a"), collective("b", sequence=1)
    assert rules(streams([a], [b]) | streams([a, b], rank=1)) == ["unordered collectives"]
