"""Hidden and exposed time count every collective, send and receive, on every rank, and each nanosecond once."""

import re

import numpy as np
import pyarrow as pa
import pytest

import npulab
from npulab import parse_graph
from npulab.profiling.render.text.runs import describe_run
from npulab.profiling.run.steps import step_trace
from npulab.simulator.trace import SCHEMAS
from npulab.testing.expectations import Expectations

START = "x = Input(type=f32[256,256]); w = Constant(weight=f32[256,256](0.1), name='w')\n"
GATHERED = parse_graph(START + "whole = AllGather(x, groups=((0, 1),)); y = MatMul(whole, w); return y")
BUSY = "big = Tile(x, repeats=(16, 16)); z = MatMul(big, big)\n"
STAGES = [
    parse_graph(START + BUSY + "Send(x, source=0, target=1); return z"),
    parse_graph("h = Recv(source=0, target=1, shape=(256, 256)); y = Relu(h); return y"),
]
RUNS = {
    "inference": lambda: npulab.run([GATHERED] * 2, timing_only=True, steps=2),
    "training": lambda: npulab.train(GATHERED, ranks=2, timing_only=True, steps=2),
    "stages": lambda: npulab.run(STAGES, timing_only=True),
}


@pytest.fixture(scope="module", params=RUNS)
def run(request):
    return RUNS[request.param]()


def test_the_step_trace_agrees_with_a_count_of_nanoseconds(run):
    for step in run.steps.to_pylist():
        computing, talking = np.zeros((2, run.steps["end_ns"].to_numpy().max()), bool)
        for task in run.tasks.to_pylist():
            if (task["rank"], task["step"]) == (step["rank"], step["step"]):
                computing[task["start_ns"] : task["end_ns"]] |= task["kind"] == "kernel"
                talking[task["start_ns"] : task["end_ns"]] |= task["group"] is not None
        assert talking.any()
        assert (step["hidden_ns"], step["exposed_ns"]) == (sum(talking & computing), sum(talking & ~computing))


def test_exposed_communication_fails_the_assertion_and_shows_in_the_summary_and_the_report(run, tmp_path):
    with pytest.raises(AssertionError, match="of the communication is hidden, less than 50%"):
        Expectations(run, tmp_path / "none").hidden_at_least("50%")
    (share,) = re.findall(r"hidden \((\d+)%\)", describe_run(run))
    assert int(share) < 50
    run.report(tmp_path / "page.html")
    assert f"communication hidden</dt><dd>{share}%" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_rank_that_hides_least_is_named_though_rank_0_is_slowest_and_hides_all():
    run = RUNS["stages"]()
    first, second = run.steps.to_pylist()
    assert first["iteration_ns"] > second["iteration_ns"]
    assert first["hidden_ns"] > 10 * first["exposed_ns"]
    assert re.search(r"Recv × 1 taking .* \(rank 1, the most exposed\)", describe_run(run))
    assert npulab.diff(run, run).new.exposed_ns == second["exposed_ns"]


def test_collectives_that_overlap_count_once():
    spans = [("mark", 0, 0, 0), ("collective", None, 10, 50), ("collective", None, 30, 70), ("kernel", None, 0, 40)]
    rows = [
        dict(zip(("kind", "log_id", "start_ns", "end_ns"), span, strict=True)) for span in [*spans, ("mark", 1, 90, 90)]
    ]
    tasks = pa.Table.from_pylist([row | {"task": at, "rank": 0} for at, row in enumerate(rows)], SCHEMAS["tasks"])
    assert step_trace(tasks).select(["hidden_ns", "exposed_ns"]).to_pylist() == [{"hidden_ns": 30, "exposed_ns": 30}]


def test_an_order_is_asserted_on_a_rank_where_the_node_is_fused_into_another(tmp_path):
    plain = parse_graph("x = Input(type=f32[8,8]); a = Relu(x); b = Softmax(a); return b")
    fused = parse_graph(START + "b = Softmax(x); p = MatMul(b, w); a = Relu(p); return a")
    with pytest.raises(AssertionError, match="nothing makes 'p' end before 'b'"):
        Expectations(npulab.run([plain, fused], timing_only=True), tmp_path / "none").before("a", "b")


def test_a_saved_run_remembers_the_faults_that_stretch_its_times(tmp_path):
    npulab.run([GATHERED] * 2, timing_only=True, faults=["slow-rank:1:3"], jitter=4).save(tmp_path / "run")
    assert "--jitter 4 --fault slow-rank:1:3" in describe_run(npulab.Run.load(tmp_path / "run"))


def test_unlike_ranks_take_the_memory_of_the_fullest_and_not_the_sum_of_each_parts_most(tmp_path):
    weighty = parse_graph(
        "x = Input(type=f32[1,4096]); w = Constant(weight=f32[4096,4096](1)); y = MatMul(x, w); return y"
    )
    wide = parse_graph("z = Input(type=f32[2048,4096]); y = Relu(z); return y")
    run = npulab.run([weighty, wide], timing_only=True)
    assert "HBM in all 64.0" in describe_run(run)
    Expectations(run, tmp_path / "none").memory_at_most("65MiB")
