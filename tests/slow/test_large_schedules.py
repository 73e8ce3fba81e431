"""Models that outgrow the task slots and the events of a 310P3 many times over."""

import pytest

from tests.support.streams import ALTERNATING, SIDES, chain, compiled, ladder, run_checked

pytestmark = pytest.mark.slow


def test_a_chain_of_twenty_thousand_kernels_runs_on_a_310p3():
    model = compiled(chain(20_000), device="310P3", labels={"v*": "chain"})
    run_checked(model, 20_001, steps=1)
    assert model.counts["streams"] >= 10
    assert set(model.program.logical_streams) == {0}


@pytest.mark.parametrize(
    ("text", "policy", "labels", "multiple"),
    [
        pytest.param(chain(3001), "engine", ALTERNATING, 3002, id="to and fro"),
        pytest.param(ladder(3000), "auto", SIDES, sum(range(3002)), id="one way"),
    ],
)
def test_three_thousand_waits_run_on_the_1023_events_of_a_310p3(text, policy, labels, multiple):
    model = compiled(text, policy, "310P3", labels=labels)
    run = run_checked(model, multiple, steps=1)
    assert run.tasks["kind"].to_pylist().count("event_wait") > 1023 >= model.counts["events"]
