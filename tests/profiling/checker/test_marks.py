import pytest

from tests.support.schedules import mark, record, rules, streams, violations, wait


def marks(*log_ids):
    return [mark(log_id) for log_id in log_ids]


def test_a_whole_training_step_passes():
    main = [*marks(0, 20000, 20001, 2), record(0), mark(3), wait(1), *marks(4, 1)]
    assert rules(streams(main, [wait(0), *marks(10000, 10001, 10002, 10003), record(1)])) == []


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        (streams(marks(0, 10000, 4, 1)), "log id 10000 has no 10001"),
        (streams(marks(0, 20001, 4, 1)), "log id 20001 has no 20000"),
        (streams(marks(0, 2, 3, 4)), "log ids 0 and 1 do not pair up"),
        (streams(marks(0, 3, 2, 4, 1)), "log id 3 can come before 2"),
        (streams(marks(0, 10001, 10000, 4, 1)), "log id 10001 can come before 10000"),
        (streams(marks(0, 10002, 10003, 10000, 10001, 4, 1)), "log id 10002 can come before 10000"),
        (streams(marks(0, 4, 10000, 10001, 1)), "log id 4 can come before 10001"),
        (streams([*marks(0, 2), record(0), *marks(4, 1)], [wait(0), mark(3)]), "log id 4 can come before 3"),
        (streams([mark(10000), record(0)], [wait(0), mark(10001)]), "log ids 10000 and 10001 are on two streams"),
        (streams(marks(2, 2)), "log id 2 occurs twice in one step"),
        (streams(marks(77)), "log id 77 means nothing"),
    ],
)
def test_log_ids_must_pair_up_and_keep_the_order_of_their_phases(step, fault):
    (finding,) = violations(step)
    assert finding.message.startswith(fault)
