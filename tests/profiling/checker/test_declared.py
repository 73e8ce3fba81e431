import pytest

from npulab.profiling.checker import Declared, check_trace
from tests.support.devices import device_with
from tests.support.schedules import kernel, record, rules, streams, trace_of, violations, wait

TWO_OF_EACH = streams(
    [record(0), record(1), record(2, "notify"), record(3, "notify")],
    [wait(0), wait(1), wait(2, "notify"), wait(3, "notify")],
)


@pytest.mark.parametrize("resource", ["streams", "events", "notifies"])
def test_a_limit_is_reported_as_need_against_limit(resource):
    assert rules(TWO_OF_EACH, device=device_with(**{resource: 2})) == []
    (finding,) = violations(TWO_OF_EACH, device=device_with(**{resource: 1}))
    assert finding.message == f"the schedule needs 2 {resource}, but 910B2 has 1"


def test_an_events_wait_takes_two_task_slots():
    def step(kernels):
        return streams([record(0)], [wait(0), *(kernel(f"k{n}") for n in range(kernels))])

    assert rules(step(62), device=device_with(task_slots=64)) == []
    assert rules(step(63), device=device_with(task_slots=64)) == ["device limit"]


def test_planned_memory_must_fit_the_device():
    regions = [(0, "hbm", 0, 2048, "activations", "activations")]
    assert rules(streams([kernel("k")]), regions=regions, device=device_with(hbm_bytes=2048)) == []
    assert rules(streams([kernel("k")]), regions=regions, device=device_with(hbm_bytes=1024)) == ["device limit"]


@pytest.mark.parametrize("key", ["tasks", "streams", "events", "notifies"])
def test_a_declared_count_must_be_the_traces(key):
    counts, trace = {"tasks": 8, "streams": 2, "events": 2, "notifies": 2}, trace_of([TWO_OF_EACH])
    assert check_trace(trace, Declared(counts, {})).passed
    (finding,) = check_trace(trace, Declared(counts | {key: 5}, {})).violations
    assert finding.message == f"counts.{key} is 5, but the trace has {counts[key]}"
