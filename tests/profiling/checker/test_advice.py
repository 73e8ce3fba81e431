from dataclasses import replace

import npulab
from npulab.profiling.checker import check_trace
from tests.support.onnx_models import LIGHT_NETWORKS
from tests.support.schedules import kernel, record, streams, table, trace_of, wait

A, B, C, D = map(kernel, "abcd")


def advice(step, rule, **tables):
    verdict = check_trace(replace(trace_of([step]), **tables), with_advice=True)
    assert verdict.passed
    return [finding for finding in verdict.advice if finding.rule == rule]


def needless_events(step):
    return [finding.tasks[0].name for finding in advice(step, "needless event")]


def test_of_two_crossing_events_the_outer_is_implied():
    assert needless_events(streams([A, record(0), B, record(1)], [wait(1), C, wait(0), D])) == ["e0"]


def test_an_event_that_a_path_through_a_third_stream_implies_is_needless():
    step = streams([A, record(0), record(2)], [wait(0), B, record(1)], [wait(2), wait(1), C])
    assert needless_events(step) == ["e2"]


def test_of_two_events_for_the_same_work_one_is_kept():
    assert needless_events(streams([A, record(0), record(1)], [wait(0), wait(1), B])) == ["e1"]


def test_a_record_that_nothing_waits_for_is_needless():
    assert needless_events(streams([A, record(0)])) == ["e0"]


def test_events_that_each_order_something_are_not_remarked_on():
    assert needless_events(streams([A, record(0), B, record(1)], [wait(0), C, wait(1), D])) == []


def test_a_stream_that_can_overlap_nothing_is_needless():
    (finding,) = advice(streams([A, record(0), wait(1), C], [wait(0), B, record(1)]), "needless stream")
    assert finding.message == "stream 1 overlaps no work of another stream"
    assert advice(streams([A, record(0), C, wait(1)], [wait(0), B, record(1)]), "needless stream") == []


def test_memory_that_never_holds_a_live_tensor_is_pointed_out():
    size = 1 << 20
    regions = table("regions", [(0, "hbm", 0, 4 * size, "activations", "activations")])
    one = streams([kernel("write", writes={"a": (0, size)}), kernel("read", {"a": (0, size)})])
    (finding,) = advice(one, "idle memory", regions=regions)
    assert finding.message == "even at the peak, 3.00 MiB of 4.00 MiB in hbm holds no live tensor"
    assert advice(streams([kernel("write", writes={"a": (0, 4 * size)})]), "idle memory", regions=regions) == []


def test_the_default_policies_leave_nothing_to_advise_and_unshared_memory_does():
    network = LIGHT_NETWORKS / "light_squeezenet.onnx"
    assert npulab.check(network).advice == ()
    assert [finding.rule for finding in npulab.check(network, memory="unshared").advice] == ["idle memory"]
