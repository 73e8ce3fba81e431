"""What each reader of a run or a model makes of gears and dynamic execution."""

import csv
import json

import npulab
from npulab.profiling.analysis.history import Cause, History
from npulab.profiling.analysis.path import critical_paths
from npulab.profiling.diff.outline import outline
from npulab.profiling.diff.snapshot import format_snapshot, read_snapshot
from npulab.profiling.render.text.models import describe_model, model_facts
from npulab.profiling.render.text.reasons import describe_explained, explain
from npulab.profiling.render.text.runs import describe_run
from npulab.profiling.render.text.tasks import task_listing
from tests.support.onnx_models import onnx_model
from tests.support.runs import dynamic

SOURCE = onnx_model("g (float[n,8] x) => (float[n,8] y) { a = Softmax(x)  y = Relu(a) }")


def test_the_summary_counts_the_hosts_waits():
    assert "1 wait for the device" in (text := describe_run(dynamic()))
    assert "the longest is for the value of found.count" in text


def test_the_critical_path_fills_the_step_and_is_mostly_the_hosts():
    run = dynamic()
    (path,) = critical_paths(History(run.tasks, [1]), run.steps)
    assert sum(end - start for _, start, end in path.segments) == run.summary["step_ns"][1]
    assert path.overheads[Cause.HOST] > 0.7 * run.summary["step_ns"][1]


def test_a_saved_run_passes_its_check_and_has_the_hosts_track(tmp_path):
    dynamic().save(tmp_path)
    assert npulab.check(tmp_path).passed
    events = json.loads((tmp_path / "timeline.json").read_text())
    (host,) = (event["tid"] for event in events if event.get("args", {}).get("name") == "Host")
    slices = {(event["cat"], event["name"]) for event in events if event["ph"] == "X" and event["tid"] == host}
    assert {("host", "a"), ("notify_record", "a"), ("event_wait", "value of found.count")} <= slices


def test_the_exports_launch_each_kernel_just_before_it_runs(tmp_path):
    run = dynamic()
    (kineto,) = run.export("kineto", tmp_path / "kineto")
    events = json.loads(kineto.read_text())["traceEvents"]
    starts = {
        kind: sorted(event["ts"] for event in events if event.get("cat") == kind) for kind in ("cpu_op", "kernel")
    }
    assert all(any(0 <= kernel - launch < 0.1 for launch in starts["cpu_op"]) for kernel in starts["kernel"])
    (details,) = (file for file in run.export("ascend", tmp_path / "ascend") if file.name == "kernel_details.csv")
    assert {row["OP State"] for row in csv.DictReader(details.read_text().splitlines())} == {"dynamic"}


def test_a_diff_tells_of_other_shapes_also_from_a_snapshot(tmp_path):
    (tmp_path / "old.schedule").write_text(format_snapshot(outline(dynamic(3))), encoding="utf-8")
    assert read_snapshot(tmp_path / "old.schedule") == outline(dynamic(3))
    changes = npulab.diff(tmp_path / "old.schedule", dynamic(5)).changes
    assert changes["shapes"] == ["dynamic: x f32[3,8] → dynamic: x f32[5,8]"]


def test_inspect_tells_of_each_gear_and_of_each_dynamic_node():
    model = npulab.compile(SOURCE, dynamic_batch_size="1,4", hybrid=True)
    reason = "the shape of its input 'x' depends on input 'x' (f32[-1,8])"
    assert "1: x:4,8 (2 nodes" in describe_model(model)
    assert json.loads(json.dumps(model_facts(model)))["dynamic"][0] == {"node": "a", "op": "Softmax", "reason": reason}
    assert {"host, in each step", "gear 0, stream 0", "gear 1, stream 0"} <= task_listing(model).keys()
    why = [describe_explained(each).splitlines()[1].split(None, 1) for each in explain(model, "a")]
    assert why == [["in", "gear 0"], ["in", "gear 1"], ["dynamic", reason]]
