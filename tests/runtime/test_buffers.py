"""Inputs that stay on the device, in memory that the caller owns."""

import numpy as np
import pytest

import npulab
from npulab.simulator.program.tasks import Pool
from tests.support.builds import STREAM_POLICIES
from tests.support.placing import built, ops, outputs

LENT = {"caller_owned": ["w"]}
PAIR = "x = Input(type=f32[2])\nw = Input(type=f32[2])\n"
SCALED = PAIR + "y = Mul(x, w)\nreturn y, w"
X = np.float32([1, 2])


def test_a_model_reads_the_callers_memory_where_it_lies_and_never_frees_it():
    model, runtime = built(SCALED, LENT), npulab.Runtime()
    w = runtime.buffer(np.float32([3, 4]))
    with runtime.load(model, {"w": w}) as loaded:
        first = outputs(loaded, x=X)
        w.write(np.float32([5, 6]))
        second = npulab.run(loaded, {"x": X})
    assert (first["y"].tolist(), first["w"].tolist(), second.outputs["y"].tolist()) == ([3, 8], [3, 4], [5, 12])
    assert [name for name in second.tasks["name"].to_pylist() if name.startswith("upload")] == ["upload x"]
    assert (w.read().tolist(), runtime.chips[0].pools.used[Pool.HBM]) == ([5, 6], 512)
    w.free()
    assert not any(runtime.chips[0].pools.used.values())


@pytest.mark.parametrize("streams", STREAM_POLICIES)
def test_an_update_changes_the_callers_buffer_and_later_readers_see_it(streams, tmp_path):
    text = PAIR + "old = Cast(w, to=f64)\nsum = Add(w, x)\nnew = Assign(w, sum)\ny = Neg(new)\nreturn y, old"
    built(text, LENT, streams=streams).save(tmp_path / "model.npum")
    model, runtime = npulab.compile(tmp_path / "model.npum"), npulab.Runtime()
    w = runtime.buffer(np.float32([10, 20]))
    results = outputs(runtime.load(model, {"w": w}), x=X)
    assert "Copy" not in ops(model)
    assert (results["old"].tolist(), results["y"].tolist(), w.read().tolist()) == ([11, 22], [-12, -24], [12, 24])


def test_an_update_between_convolutions_reaches_the_callers_buffer_in_its_own_layout():
    graph = npulab.parse_graph("""
        w = Input(type=f32[1,16,4,4])
        filters = Constant(weight=f32[16,16,1,1](1))
        a = Conv(w, filters)
        new = Assign(w, a)
        y = Conv(new, filters)
        return y
    """)
    runtime = npulab.Runtime()
    w = runtime.buffer(np.ones((1, 16, 4, 4), np.float32))
    results = outputs(runtime.load(npulab.compile(graph, directives={"memory": LENT}), {"w": w}))
    assert (set(w.read().flat), set(results["y"].flat)) == ({16**2}, {16**3})


def test_a_collective_works_on_copies_of_each_ranks_buffer():
    model = built(PAIR + "p, q = AllReduce(x, w, groups=((0, 1),))\ny = Add(p, q)\nreturn y", LENT)
    runtime = npulab.Runtime(ranks=2)
    w = runtime.buffer(np.float32([10, 20]))
    w.write(np.float32([100, 200]), rank=1)
    assert outputs(runtime.load(model, {"w": w}), x=X)["y"].tolist() == [112, 224]
    assert [w.read(rank).tolist() for rank in range(2)] == [[10, 20], [100, 200]]


def test_without_a_buffer_it_can_be_timed_but_not_run():
    model = built(SCALED, LENT)
    assert npulab.run(model, timing_only=True).summary["violations"] == []
    with pytest.raises(npulab.InputError, match=r"input 'w' is the caller's to hold.*Runtime\.load"):
        npulab.run(model)


@pytest.mark.parametrize(
    ("lend", "message"),
    [
        (lambda runtime: {"w": runtime.buffer(np.float32([1]))}, r"is a f32\[2\], but its buffer holds a f32\[1\]"),
        (lambda runtime: {"y": runtime.buffer(X)}, "does not list 'y'"),
        (lambda runtime: {"w": X}, "needs a buffer from Runtime.buffer"),
        (lambda runtime: {"w": npulab.Runtime().buffer(X)}, "belongs to another runtime"),
        (lambda runtime: dict.fromkeys("xw", runtime.buffer(X)), "one buffer is lent for two inputs"),
    ],
)
def test_a_buffer_that_does_not_suit_is_refused(lend, message):
    runtime = npulab.Runtime()
    with pytest.raises(npulab.InputError, match=message):
        runtime.load(built(SCALED, {"caller_owned": ["*"]}), lend(runtime))


def test_a_buffer_cannot_be_freed_under_a_loaded_model():
    runtime = npulab.Runtime()
    w = runtime.buffer(X)
    with runtime.load(built(SCALED, LENT), {"w": w}), pytest.raises(npulab.InputError, match="unload it first"):
        w.free()
