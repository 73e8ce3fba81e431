"""Run folders as the checker's input: our own, changed ones, and those of another tool."""

import json
import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import npulab
from tests.support.onnx_models import LIGHT_NETWORKS

pytestmark = pytest.mark.usefixtures("blank_timelines")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    npulab.run(LIGHT_NETWORKS / "light_inception_v1.onnx", timing_only=True, steps=2).save(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


def rewrite(path, change):
    pq.write_table(change(pq.read_table(path)), path)


def foreign(folder, events):
    """Only the two tables, with only their fixed columns, in the dtypes that a data frame would give."""
    kinds = ["kernel", *["event_record", "event_wait"] * events, "kernel"]
    tasks = {
        "task": [10, *[20, 30] * events, 40],
        "rank": [0] * len(kinds),
        "step": [0] * len(kinds),
        "stream": [0, *[0, 1] * events, 1],
        "kind": pa.array(kinds).dictionary_encode(),
        "name": ["conv", *["sync"] * 2 * events, "relu"],
        "sync_id": [float("nan"), *[7.0, 7.0] * events, float("nan")],
    }
    accesses = {
        "task": [10, 10, 40],
        "pool": ["hbm"] * 3,
        "address": [4096, 0, 0],
        "size": [64] * 3,
        "write": [False, True, False],
        "tensor": ["weight", "y", "y"],
    }
    for name, columns in (("tasks", tasks), ("accesses", accesses)):
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    return folder


def test_a_saved_run_passes_with_nothing_left_unchecked(saved):
    verdict = npulab.check(saved)
    assert (verdict.violations, verdict.unchecked) == ((), ())


def test_the_order_of_rows_and_their_times_do_not_matter(folder):
    rewrite(folder / "tasks.parquet", lambda tasks: tasks.drop_columns(["start_ns", "end_ns"])[::-1])
    rewrite(folder / "accesses.parquet", lambda accesses: accesses[::-1])
    assert npulab.check(folder).violations == ()


def test_the_order_of_access_rows_does_not_break_a_bucket(tmp_path):
    npulab.train(LIGHT_NETWORKS / "light_squeezenet.onnx", ranks=2, timing_only=True).save(tmp_path)
    rewrite(tmp_path / "accesses.parquet", lambda accesses: accesses[::-1])
    assert npulab.check(tmp_path).violations == ()


def test_a_dropped_event_is_reported_once_over_all_steps_by_the_users_nodes(folder):
    tasks = pq.read_table(folder / "tasks.parquet")
    waits = tasks.filter((pc.field("kind") == "event_wait") & ~pc.match_substring(pc.field("name"), " end"))
    dropped = waits.to_pylist()[0]
    rewrite(folder / "tasks.parquet", lambda tasks: tasks.filter(pc.field("name") != dropped["name"]))
    # Ids are recycled, so the later users of one may have counted on the dropped event too.
    race, declaration = (found for found in npulab.check(folder).violations if not found.rule.endswith(" signal"))
    assert " -> ".join(site.nodes[0] for site in race.tasks) == dropped["name"]
    assert (race.rule, declaration.rule) == ("race", "wrong declaration")


def test_a_declared_size_must_be_the_planned_one(folder):
    summary = json.loads((folder / "summary.json").read_text())
    summary["memory"]["activations"] //= 2
    (folder / "summary.json").write_text(json.dumps(summary))
    (finding,) = npulab.check(folder).violations
    assert finding.message.startswith("memory.activations is")


def test_another_tools_two_tables_are_judged_and_the_rest_is_called_unchecked(tmp_path):
    verdict = npulab.check(foreign(tmp_path, events=1))
    assert verdict.passed
    assert "control edges" in verdict.unchecked
    (finding,) = npulab.check(foreign(tmp_path, events=0)).violations
    assert finding.mend == "a wait for 'conv' before 'relu'"


def renamed_kind(tasks):
    return tasks.set_column(4, "kind", pc.replace_substring(tasks["kind"], "event_wait", "EventWait"))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tasks", lambda tasks: tasks.drop_columns(["stream"]), "needs a value of 'stream'"),
        ("tasks", lambda tasks: tasks.drop_columns(["sync_id"]), "has no sync_id"),
        ("tasks", lambda tasks: pa.concat_tables([tasks, tasks[:1]]), "task 0 twice"),
        ("tasks", lambda tasks: tasks[1:], "which the task table lacks"),
        ("tasks", renamed_kind, "'EventWait'"),
        ("accesses", lambda rows: rows.set_column(2, "address", rows["tensor"]), "is damaged"),
    ],
)
def test_a_table_that_cannot_be_judged_is_refused_with_the_cause(folder, name, change, cause):
    rewrite(folder / f"{name}.parquet", change)
    with pytest.raises(npulab.InputError, match=cause):
        npulab.check(folder)


def test_a_folder_from_a_newer_version_is_refused(folder):
    (folder / "summary.json").write_text('{"format": 99}')
    with pytest.raises(npulab.InputError, match=r"format 99.*upgrade"):
        npulab.check(folder)


def test_a_loaded_run_has_the_saved_ones_summary_tables_and_outputs(tmp_path):
    graph = npulab.parse_graph("x = Input(type=f32[2])\ny = Neg(x)\nreturn y")
    run = npulab.run(graph, {"x": [1.0, -2.0]})
    run.save(tmp_path)
    loaded = npulab.Run.load(tmp_path)
    assert (loaded.summary, loaded.tasks, loaded.steps) == (run.summary, run.tasks, run.steps)
    assert loaded.outputs["y"].tolist() == [-1, 2]


def test_a_folder_whose_tasks_are_not_its_summarys_is_refused_by_readers_of_times(folder):
    rewrite(folder / "tasks.parquet", lambda tasks: tasks.filter(pc.field("step") == 0))
    with pytest.raises(npulab.InputError, match="do not give the steps"):
        npulab.Run.load(folder)
