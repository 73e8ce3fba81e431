import pytest

from tests.profiling.export.handmade import Timeline, handmade, kernel, read_json, row, simulated_once


@pytest.fixture
def trace(export):
    return lambda run, **filters: Timeline(read_json(export(run, "kineto", **filters)[0])["traceEvents"])


def device_slices(timeline):
    return [event for event in timeline.find() if "stream" in event["args"]]


def test_each_rank_has_a_file_that_gives_its_rank_on_the_first_line(export):
    paths = export(simulated_once(handmade(ranks=3)), "kineto", ranks="1-2")
    assert [path.name for path in paths] == ["rank1.pt.trace.json", "rank2.pt.trace.json"]
    assert '{"rank": 2, "world_size": 3}' in paths[1].read_text().splitlines()[0]


def test_work_is_named_as_on_a_gpu_and_a_collective_includes_its_wait(trace):
    slices = device_slices(trace(handmade(), steps=0))
    assert [(e["name"], e["cat"], e["args"]["stream"], e["ts"], e["dur"]) for e in slices] == [
        ("Memcpy HtoD", "gpu_memcpy", 99, 2, 5),
        ("cube::matmul", "kernel", 100, 12, 20),
        ("vector::relu", "kernel", 100, 33, 30),
        ("ncclKernel_AllReduce", "kernel", 101, 33, 57),
        ("cpu::topk", "kernel", 102, 50, 20),
        ("vector::relu", "kernel", 100, 91, 15),
        ("Memcpy DtoD", "gpu_memcpy", 100, 106, 2),
    ]


def test_a_copy_gives_its_bytes_and_bandwidth(trace):
    (upload,) = trace(handmade(), steps=0).find(name="Memcpy HtoD")
    assert (upload["args"]["bytes"], upload["args"]["memory bandwidth (GB/s)"]) == (4000, 0.8)


def test_no_name_from_the_model_can_pass_a_kernel_off_as_a_copy_or_a_wait(trace):
    rows = [kernel(0, "ncclKernel Memcpy", "SyncBatchNorm", "vector", 1, 2)]
    (only,) = device_slices(trace(handmade(lambda *_: rows, steps=1)))
    assert (only["name"], only["args"]["name"]) == ("vector::syncbatchnorm", "ncclKernel Memcpy")


def test_each_task_has_one_launch_before_it_within_its_step(trace):
    timeline = trace(handmade())
    steps = timeline.spans(cat="user_annotation")
    flows = [(launch, task) for launch, task in timeline.flows() if task["thread"] != "Host copies"]
    assert len(flows) == 12
    for launch, task in flows:
        start, end = steps[task["ts"] > 110]
        assert launch["args"]["correlation"] == task["args"]["correlation"]
        assert start < launch["ts"] < min(task["ts"], start + 0.1, end)


def test_a_kernel_at_the_very_start_of_a_step_is_launched_within_that_step(trace):
    rows = [kernel(stream, "k", "Relu", "vector", 0, 100) for stream in range(3)]
    timeline = trace(handmade(lambda *_: rows))
    assert timeline.spans(cat="user_annotation") == [(9.97, 109.969), (109.97, 209.999)]
    assert [start for start, _ in timeline.spans(cat="cpu_op")] == [9.972, 9.982, 9.992, 109.972, 109.982, 109.992]


def test_a_copy_at_time_zero_is_not_launched_at_a_negative_time(trace):
    rows = [row(-1, "copy", "upload", -10, -5, op="HostCopy")]
    assert min(event["ts"] for event in trace(handmade(lambda *_: rows)).events) == 0


def test_tasks_of_unknown_kinds_are_not_work(trace):
    rows = [kernel(0, "k", "Relu", "vector", 1, 2), row(0, "future", "later", 2, 9)]
    assert [event["name"] for event in device_slices(trace(handmade(lambda *_: rows, steps=1)))] == ["vector::relu"]
