"""Ranking, drawing and the journal, on rows made by hand."""

import pytest

from npulab import InputError
from npulab.sweeps.results.folder import open_journal
from npulab.sweeps.results.picture import draw_sweep
from npulab.sweeps.results.result import Per, Sweep
from npulab.sweeps.results.table import Outcome, Status, row_of, table_of

OK, FAILED = Outcome(Status.OK, None, {"step_ns": 5, "last_loss": 0.1}), Outcome(Status.FAILED, "too large")


def sweep_of(*points, per=None):
    """Each point is its microseconds, bytes and samples."""
    rows = [
        row_of({"seed": seed}, samples, Outcome(Status.OK, None, {"step_ns": us * 1000, "memory_bytes": size}))
        for seed, (us, size, samples) in enumerate(points)
    ]
    rows.append(row_of({"seed": 99}, 1000, FAILED))
    return Sweep(table_of({"seed": int}, rows, {"model": "m", "train": False}), per)


def numbers(rows):
    return [row["point"] for row in rows]


def test_the_front_holds_what_nothing_beats_in_both_time_and_memory():
    sweep = sweep_of((30, 10, 1), (10, 50, 1), (10, 40, 1), (20, 40, 1), (25, 20, 1), (25, 20, 1), (40, 15, 1))
    assert numbers(sweep.best) == [2, 1, 3, 4, 5, 0, 6]
    assert numbers(sweep.front) == [2, 4, 0]


def test_points_with_different_batches_are_ranked_per_sample_unless_asked():
    points = (10, 1, 1), (20, 2, 4)
    assert numbers(sweep_of(*points).best) == [1, 0]
    assert numbers(sweep_of(*points, per=Per.STEP).best) == [0, 1]


def test_the_picture_has_each_point_and_the_front():
    (axes,) = draw_sweep(sweep_of((30, 10, 1), (10, 40, 1), (35, 50, 1))).axes
    *points, front = (line.get_xydata().tolist() for line in axes.lines)
    assert sorted(place for group in points for place in group) == [[10, 30], [40, 10], [50, 35]]
    assert front == [[40, 10], [10, 30]]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("device memory per rank (B)", "time per step (µs)")


def journal_with(folder, identity, **outcomes):
    journal = open_journal(folder, identity)
    for key, outcome in outcomes.items():
        journal.add(key, outcome)
    journal.close()
    return journal.outcomes


def test_a_line_cut_short_costs_only_its_own_point(tmp_path):
    journal_with(tmp_path, {}, a=OK, b=OK)
    (path := tmp_path / "sweep.jsonl").write_bytes(path.read_bytes()[:-9])
    journal_with(tmp_path, {}, c=FAILED)
    assert journal_with(tmp_path, {}) == {"a": OK, "c": FAILED}


def test_a_sweep_in_which_nothing_ran_may_be_corrected_in_place(tmp_path):
    journal_with(tmp_path, {"model": "wrong"}, a=FAILED)
    assert journal_with(tmp_path, {"model": "right"}, b=OK) == {}
    assert journal_with(tmp_path, {"model": "right"}) == {"b": OK}


@pytest.mark.parametrize("name", ["sweep.parquet", "sweep.png", "sweep.jsonl"])
def test_a_file_that_is_not_ours_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not a sweep.s"):
        open_journal(tmp_path, {})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "sweep.jsonl").write_text('{"npulab_sweep": 2, "identity": {}}')
    with pytest.raises(InputError, match="has format 2"):
        open_journal(tmp_path, {})
