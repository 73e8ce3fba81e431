"""A verdict says what it could not check."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import npulab
from npulab import parse_graph
from npulab.profiling.checker import check_trace
from npulab.profiling.render.text.runs import describe_run
from npulab.profiling.render.text.verdicts import describe_verdict
from npulab.testing.expectations import Expectations
from tests.support.onnx_models import onnx_model

SUMMED = parse_graph(
    "x = Input(type=f32[8]); a = Softmax(x); b = Add(a, x); y = AllReduce(b, groups=((0, 1),)); return y"
)
BRANCH = "If(b) <then_branch = t () => (float[4] p) { p = Relu(x) }, else_branch = e () => (float[4] q) { q = Neg(x) }>"
ONE = onnx_model(f"g (float[4] x, bool b) => (float[4] y) {{ y = {BRANCH} }}")
X = np.ones(4, np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    npulab.run([SUMMED] * 2).save(folder := tmp_path_factory.mktemp("coverage") / "run")
    return folder


def last_read_of_b(folder):
    tasks = pq.read_table(folder / "tasks.parquet").filter((pc.field("name") == "b") & (pc.field("kind") == "kernel"))
    return (pc.field("task") == tasks["task"][-1]) & ~pc.field("write") & (pc.field("port") == 1)


@pytest.mark.parametrize(
    ("table", "lost", "claim"),
    [
        ("accesses", lambda _: pc.field("size") > 0, "accesses are not all listed"),
        ("accesses", lambda _: ~pc.field("write"), "accesses are not all listed"),
        ("accesses", last_read_of_b, "the accesses that the table has lost: 1 of"),
        ("edges", lambda _: pc.field("rank") == 1, "the edges that the table has lost"),
        ("groups", lambda _: pc.field("rank") >= 0, "every rank of a collective's group"),
    ],
)
def test_lost_rows_are_called_unchecked(saved, table, lost, claim, tmp_path):
    shutil.copytree(saved, folder := tmp_path / "run")
    pq.write_table(pq.read_table(saved / f"{table}.parquet").filter(~lost(saved)), folder / f"{table}.parquet")
    assert npulab.check(saved).unchecked == ()
    said = describe_verdict(npulab.check(folder))
    assert said.startswith("passed in part")
    assert claim in said


def test_lost_accesses_show_without_a_summary_and_fail_the_assertion_and_the_report(saved, tmp_path):
    run = npulab.Run.load(saved)
    run = replace(run, trace=replace(run.trace, accesses=run.accesses.slice(0, 0)))
    assert check_trace(run.trace).unchecked
    with pytest.raises(AssertionError, match="not whole"):
        Expectations(run, tmp_path / "none").no_violations()
    run.report(tmp_path / "page.html")
    assert "Check passed in part" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_run_whose_like_ranks_are_simulated_once_is_whole():
    few, each = (npulab.run([SUMMED] * 2, timing_only=only) for only in (True, False))
    assert (npulab.check(few).unchecked, few.summary["rows"]) == ((), each.summary["rows"])


def test_a_model_alone_leaves_its_peers_unchecked():
    assert "other ranks" in npulab.check(SUMMED).unchecked[0]
    assert npulab.check([SUMMED] * 2).unchecked == ()


@pytest.mark.parametrize("options", [{}, {"static_ops": -1}], ids=["static", "dynamic"])
def test_a_run_names_the_branch_that_it_took_one_way(options, tmp_path):
    run = npulab.run(ONE, {"x": X, "b": np.bool_(True)}, **options)
    assert npulab.check(run).unchecked == ("any way through 'y' that the run did not take",)
    assert "not checked: any way through 'y'" in describe_run(run)
    Expectations(run, tmp_path / "none").no_violations()


@pytest.mark.parametrize(("trips", "unchecked"), [(0, 1), (2, 0)])
def test_a_loop_is_checked_once_its_body_has_run(trips, unchecked):
    loop = onnx_model(
        """g (float[4] x, int64 n) => (float[4] y) { y = Loop(n, , x) <body =
        l (int64 i, bool c, float[4] v) => (bool more, float[4] u) { u = Tanh(v)  more = Identity(c) }> }"""
    )
    assert len(npulab.check(npulab.run(loop, {"x": X, "n": np.int64(trips)})).unchecked) == unchecked


def test_a_model_is_checked_in_every_branch_but_not_in_every_combination_or_where_it_is_dynamic():
    two = onnx_model(f"g (float[4] x, bool b) => (float[4] y, float[4] z) {{ y = {BRANCH}  z = {BRANCH} }}")
    assert npulab.check(ONE).unchecked == ()
    assert npulab.check(two).unchecked == ("every combination of the branches of 'y', 'z'",)
    assert "dynamic node" in npulab.check(ONE, static_ops=-1).unchecked[0]
