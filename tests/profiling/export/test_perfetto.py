import pytest

import npulab
from npulab.profiling.export.chrome import write_chrome_trace
from tests.profiling.export.handmade import Timeline, handmade, kernel, mark, read_json, row, simulated_once
from tests.support.onnx_models import floats, onnx_model


@pytest.fixture
def timeline(export):
    return lambda run, **filters: Timeline(read_json(*export(run, "perfetto", **filters)))


def arrows(timeline, kind):
    """The ranks at the two ends of those that start from one kind of record."""
    return [(record["pid"], task["pid"]) for record, task in timeline.flows() if record["cat"] == kind]


def test_every_task_is_drawn_once(timeline):
    run = handmade()
    drawn = timeline(run)
    numbers = [event["args"]["task"] for event in drawn.find() + drawn.find("i") if "task" in event["args"]]
    assert sorted(numbers) == run.tasks["task"].to_pylist()


def test_a_task_is_a_slice_on_its_rank_and_stream(timeline):
    drawn = timeline(handmade())
    assert drawn.spans(process="Rank 1 (910B2)", thread="Stream 0", name="mm") == [(12, 38), (112, 138)]
    assert drawn.spans(process="Rank 0 (910B2)", thread="Host") == [(2, 7), (102, 107)]


def test_an_unfiltered_export_is_the_run_folders_timeline(export, tmp_path):
    write_chrome_trace(handmade(), tmp_path / "timeline.json")
    (exported,) = export(handmade(), "perfetto")
    assert exported.read_bytes() == (tmp_path / "timeline.json").read_bytes()


def test_an_arrow_goes_from_an_event_record_to_the_task_that_it_lets_start(timeline):
    flows = timeline(handmade(), ranks=0, steps=1).flows()
    assert [(record["name"], record["ts"], task["name"], task["ts"]) for record, task in flows] == [
        ("reduced", 190, "update", 191),
        ("ready", 132, "bucket", 133),
    ]


@pytest.mark.parametrize(("steps", "targets"), [("0,1", [110]), ("0,2", [])])
def test_an_arrow_leads_into_the_next_step_but_not_over_one_that_is_left_out(timeline, steps, targets):
    rows = [row(0, "event_wait", "e", 0, 100, sync_id=0), row(1, "event_record", "e", 99, 100, sync_id=0)]
    flows = timeline(handmade(lambda *_: rows, ranks=1, steps=3), steps=steps).flows()
    assert [task["ts"] for _, task in flows] == targets


def test_a_wait_for_peers_gets_its_arrow_from_the_last_to_arrive(timeline):
    assert arrows(timeline(handmade(ranks=3, steps=1)), "notify_record") == [(2, 0), (2, 1)]


def test_no_arrow_comes_from_a_rank_that_is_left_out(timeline):
    drawn = timeline(handmade(ranks=3), ranks="0,1")
    assert list(drawn.processes) == [0, 1]
    assert arrows(drawn, "notify_record") == []


def test_one_record_can_end_several_waits(timeline):
    rows = [row(0, "event_record", "e", 5, 6, sync_id=0)]
    for stream in (1, 2):
        rows += [row(stream, "event_wait", "e", 0, 6, sync_id=0), kernel(stream, "k", "Relu", "vector", 6, 9)]
    flows = timeline(handmade(lambda *_: rows, ranks=1, steps=1)).flows()
    assert [task["thread"] for _, task in flows] == ["Stream 1", "Stream 2"]


def test_reduces_that_overlap_in_part_get_a_thread_each(timeline):
    marks = [mark(1, 10_000, 10), mark(1, 10_001, 50), mark(2, 10_002, 30), mark(2, 10_003, 70)]
    drawn = timeline(handmade(lambda *_: marks, ranks=1))
    assert drawn.spans(thread="Reduces") == [(20, 60), (120, 160)]
    assert drawn.spans(thread="Reduces 2") == [(40, 80), (140, 180)]


def test_memory_counters_follow_the_live_tensors_of_the_chosen_steps(timeline):
    counters = timeline(handmade(steps=3), ranks=0, steps=1).find("C", name="HBM bytes")
    observed = [(event["ts"], event["args"]["observed"] >> 20) for event in counters]
    # The step's upload starts while the gradient of the step before is still live.
    assert observed == [(102, 3), (106, 1), (112, 2), (133, 4), (163, 3), (206, 1), (210, 1)]
    assert {event["args"]["planned"] >> 20 for event in counters} == {5}


def test_no_counter_falls_between_two_chosen_steps(timeline):
    times = [event["ts"] for event in timeline(handmade(steps=3), steps="0,2").find("C")]
    assert (max(time for time in times if time < 150), min(time for time in times if time > 150)) == (110, 202)


def test_a_rank_that_was_not_simulated_is_exported_from_its_stand_in(timeline):
    drawn = timeline(simulated_once(handmade(ranks=3, steps=1)), ranks="1,2")
    assert drawn.spans(process="Rank 2 (910B2)", name="mm") == [(12, 32)]
    assert arrows(drawn, "event_record") == [(1, 1), (1, 1), (2, 2), (2, 2)]
    assert drawn.find("C", pid=2)


def test_the_run_folder_draws_ranks_that_were_simulated_as_one_once(tmp_path):
    write_chrome_trace(simulated_once(handmade(ranks=3)), tmp_path / "timeline.json")
    assert Timeline(read_json(tmp_path / "timeline.json")).processes == {0: "Ranks 0-2 (910B2)"}


def test_a_task_of_an_unknown_kind_that_takes_no_time_is_an_instant(timeline):
    rows = [kernel(0, "k", "Relu", "vector", 1, 2), row(-1, "future", "outputs", 100, 100)]
    (instant,) = timeline(handmade(lambda *_: rows, ranks=1, steps=1)).find("i", cat="future")
    assert (instant["thread"], instant["ts"], instant["args"]["stream"]) == ("Instants", 110, -1)


@pytest.mark.parametrize("conditions", [{}, {"jitter": 1}, {"input_rate": 100}], ids=str)
def test_slices_of_a_simulated_run_nest_or_stay_apart_in_every_format(export, conditions):
    text = "mlp (float[8,64] x) => (float[8,64] y) { h = MatMul(x, a)\n r = Relu(h)\n y = MatMul(r, b) }"
    model = onnx_model(text, a=floats(64, 64), b=floats(64, 64, seed=1))
    run = npulab.train(model, ranks=2, steps=2, bucket_mb=0.01, timing_only=True, **conditions)
    traces = [
        read_json(*export(run, "perfetto")),
        read_json(export(run, "kineto")[0])["traceEvents"],
        next(read_json(path) for path in export(run, "ascend") if path.name == "trace_view.json"),
    ]
    for drawn in map(Timeline, traces):
        assert drawn.partial_overlaps() == []
        assert drawn.flows()
