import pytest

import npulab
from tests.support.training import assert_same_weights, batch_of, mlp, rows_of


def train(*faults, **options):
    return npulab.train(mlp(2, 256), batch_of(4, 256), ranks=4, steps=2, streams="single", faults=faults, **options)


@pytest.fixture(scope="module")
def healthy():
    return train()


def busy(run, rank, kind):
    return sum(row["end_ns"] - row["start_ns"] for row in rows_of(run, rank, kind=kind))


def test_a_slow_rank_keeps_its_peers_waiting_in_the_reduce(healthy):
    run, usual = train("slow-rank:2:3"), busy(healthy, 0, "kernel")
    assert [busy(run, rank, "kernel") for rank in range(4)] == [usual, usual, 3 * usual, usual]
    reduces = [step["reduce_ns"] for step in run.steps.to_pylist() if step["step"] == 0]
    assert reduces[0] == reduces[1] == reduces[3] > reduces[2] == healthy.steps["reduce_ns"][0].as_py()


def test_a_slow_link_holds_up_the_whole_group_and_no_kernel(healthy):
    run = train("slow-link:1-3:10")
    for rank in range(4):
        assert busy(run, rank, "collective") > busy(healthy, rank, "collective")
        assert busy(run, rank, "kernel") == busy(healthy, rank, "kernel")


@pytest.mark.parametrize(("link", "slowed"), [("1-0", [0, 1]), ("7-8", [7, 8]), ("1-2", [])])
def test_a_slow_link_touches_only_the_groups_that_use_it(link, slowed):
    groups = ((0, 1), (2, 3), (4, 5), (7, 8), (6, 9))
    model = npulab.compile(npulab.parse_graph(f"x = Input(type=f32[65536])\nAllReduce(x, groups={groups})\nreturn"))
    before, after = (npulab.run(model, timing_only=True, faults=faults) for faults in ([], [f"slow-link:{link}:4"]))
    assert [rank for rank in range(10) if busy(after, rank, "collective") > busy(before, rank, "collective")] == slowed


def test_faults_can_be_replayed_and_change_no_result(healthy):
    first, second = (train("slow-rank:0:1.5", "slow-link:0-1:7", jitter=4) for _ in range(2))
    assert first.tasks.equals(second.tasks)
    assert_same_weights(first.weights, healthy.weights, atol=0)
    assert first.summary["violations"] == []


def test_a_factor_of_one_is_no_fault(healthy):
    assert train("slow-rank:0:1", "slow-link:0-1:1").tasks.equals(healthy.tasks)


@pytest.mark.parametrize(
    ("name", "stall"),
    [
        ("bucket 0", r"rank 0 stream 0 waits for the notify of rank 1 in AllReduce 'bucket 0'"),
        ("batch ready", r"rank 1 stream 0 waits for notify \d+ \(batch ready\)"),
        ("batch taken", r"rank 1 host waits for notify \d+ \(batch taken\)"),
    ],
)
def test_a_lost_notify_is_a_deadlock_that_names_it(name, stall):
    with pytest.raises(npulab.ScheduleError, match=stall):
        train(f"lost-notify:1:{name}")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *(
            (fault, "cannot read the fault")
            for fault in (
                *("", "slow-rank", "fast-rank:0:2", "slow-rank:one:2", "slow-rank:0:0.5", "slow-rank:0:nan"),
                *("slow-rank:0:inf", "slow-link:0:2", "slow-link:1-1:2", "slow-link:0-1-0:2"),
            )
        ),
        ("slow-rank:4:2", "names rank 4, but there are 4"),
        ("slow-rank:-1:2", "names rank -1"),
        ("slow-link:0-4:2", "names rank 4"),
        ("lost-notify:0:bucket 9", "rank 0 records no notify 'bucket 9'; it records .*'bucket 0'"),
    ],
)
def test_a_fault_that_makes_no_sense_is_refused(fault, message):
    with pytest.raises(npulab.InputError, match=message):
        train(fault)
