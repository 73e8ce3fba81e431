"""Concats and splits that need no task."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.profiling.run.pools import pool_uses
from npulab.simulator.program.tasks import Role
from tests.support.builds import MEMORY_POLICIES, STREAM_POLICIES, data_tasks
from tests.support.onnx_models import assert_close, floats, onnx_model, runtime_outputs
from tests.support.placing import address, built, counting, ops, outputs, region_of, written

PARTS = "x = Input(type=f16[{}])\na = Neg(x)\nb = Abs(x)\n"
ROW = PARTS.format("1,32")
JOINED = ROW + "c = Concat(a, b, axis=1)\ny = Relu(c)\nreturn y"
X = counting(1, 32, dtype=np.float16)


def test_parts_are_written_side_by_side_and_their_reader_has_an_access_for_each():
    model = built(JOINED)
    run = npulab.run(model, {"x": X})
    (reader,) = (row["task"] for row in run.tasks.to_pylist() if row["name"] == "y")
    reads = [row for row in run.accesses.to_pylist() if row["task"] == reader and not row["write"]]
    assert ops(model) == ["Neg", "Abs", "Relu"]
    assert [(row["tensor"], row["address"], row["size"]) for row in reads] == [("a", 0, 64), ("b", 64, 64)]
    np.testing.assert_array_equal(run.outputs["y"], np.maximum(np.hstack([-X, abs(X)]), 0))


def test_the_checker_notices_a_part_that_is_written_beside_its_place():
    model = built(JOINED)
    part = data_tasks(model)["b"]
    moved = replace(part, writes=(replace(part.writes[0], offset=128),))
    streams = (tuple(moved if task is part else task for task in model.program.streams[0]),)
    verdict = npulab.check(replace(model, program=replace(model.program, streams=streams)))
    assert [(finding.rule, finding.tensor) for finding in verdict.violations] == [("unwritten read", "b")]


@pytest.mark.parametrize(
    ("text", "memory"),
    [
        pytest.param(PARTS.format("2,32") + "c = Concat(a, b, axis=1)", {}, id="rows before the axis"),
        pytest.param(PARTS.format("1,24") + "c = Concat(a, b, axis=1)", {}, id="parts of 48 bytes"),
        pytest.param(ROW + "c = Concat(a, a, axis=1)", {}, id="one tensor twice"),
        pytest.param(ROW + "c = Concat(a, x, axis=1)", {}, id="an input"),
        pytest.param(ROW + "w = Constant(weight=f16[1,32](1))\nc = Concat(a, w, axis=1)", {}, id="a constant"),
        pytest.param(ROW + "v = Variable(initial=f16[1,32](1), name='v')\nc = Concat(a, v, axis=1)", {}, id="variable"),
        pytest.param(ROW + "r = AllReduce(b, groups=((0, 1),))\nc = Concat(a, r, axis=1)", {}, id="in P2P"),
        pytest.param(ROW + "c = Concat(a, b, axis=1)", {"nodes": {"a": {"output_pool": "svm"}}}, id="two pools"),
        pytest.param(ROW + "c = Concat(a, b, axis=1)", {"nodes": {"a": {"output_bytes": 100}}}, id="a special size"),
        pytest.param(ROW + "c = Concat(a, b, axis=1)", {"nodes": {"c": {"join": False}}}, id="switched off for it"),
        pytest.param(ROW + "c = Concat(a, b, axis=1)", {"join": False}, id="switched off for all"),
    ],
)
def test_a_concat_keeps_its_task(text, memory):
    assert "Concat" in ops(built(f"{text}\ny = Relu(c)\nreturn y", memory))


def test_a_part_that_is_a_model_output_is_not_joined():
    assert "Concat" in ops(built(JOINED + ", a"))


def test_a_joined_output_is_written_straight_into_the_callers_buffer():
    model = built(ROW + "y = Concat(a, b, axis=0)\nreturn y")
    assert (ops(model), model.memory["activations"]) == (["Neg", "Abs"], 0)
    assert region_of(model, written(model, "b")).role is Role.OUTPUTS
    np.testing.assert_array_equal(outputs(model, x=X)["y"], np.vstack([-X, abs(X)]))


def test_joins_nest_and_a_part_lies_in_only_one():
    model = built(
        ROW
        + """c = Relu(x)
        inner = Concat(a, b, axis=1)
        outer = Concat(c, inner, axis=1)
        other = Concat(b, a, axis=1)
        return outer, other"""
    )
    assert list(data_tasks(model)) == ["a", "b", "c", "other"]
    assert [written(model, name).offset for name in "cab"] == [0, 64, 128]
    expected = {"outer": np.hstack([np.maximum(X, 0), -X, abs(X)]), "other": np.hstack([abs(X), -X])}
    assert_close(outputs(model, x=X), expected, tolerance=0)


def test_a_split_of_a_variable_reads_its_slices_where_they_lie():
    model = built(f"""
        v = Variable(initial=f32[16]({list(range(16))}), name='v')
        low, high = Split(v, num_outputs=2)
        y = Sub(high, low)
        return y
    """)
    assert [(read.tensor, read.offset) for read in data_tasks(model)["y"].reads] == [("v", 32), ("v", 0)]
    runtime = npulab.Runtime()
    assert outputs(runtime.load(model))["y"].tolist() == [8] * 8
    assert runtime.variables()["v"].tolist() == list(range(16))


def test_a_split_keeps_its_task_if_its_source_is_updated_before_a_slice_is_read():
    model = built("""
        v = Variable(initial=f32[16](1), name='v')
        low, high = Split(v, num_outputs=2)
        twice = Add(v, v)
        new = Assign(v, twice)
        y = Add(low, high, after=new)
        return y
    """)
    assert "Split" in ops(model)
    assert outputs(model)["y"].tolist() == [4] * 8


def test_a_slice_of_a_joined_tensor_reads_just_the_bytes_of_the_parts_that_it_covers():
    model = built(ROW + "c = Concat(a, b, axis=1)\np, q = Split(c, axis=1, split=(16, 48))\ny = Relu(q)\nreturn y")
    (read,) = data_tasks(model)["y"].reads
    assert [(part.tensor, part.offset, part.type.nbytes) for part in read.parts] == [("a", 32, 32), ("b", 64, 64)]
    np.testing.assert_array_equal(outputs(model, x=X)["y"], np.maximum(np.hstack([-X, abs(X)]), 0)[:, 16:])


def test_a_split_tensor_counts_once_among_the_live_bytes():

    model = built(ROW + "p, q = Split(a, axis=1, num_outputs=2)\ny = Add(p, q)\nreturn y")
    hbm = next(pool_uses(npulab.run(model).trace, 0))
    assert sorted(hbm.lives.sizes.tolist()) == [32, 64, 64]


def test_a_join_that_would_hold_a_large_buffer_through_the_peak_is_not_made():
    model = built("""
        x = Input(type=f32[8])
        skip = Neg(x)
        wide = Tile(skip, repeats=(4096,))
        narrow = ReduceSum(wide)
        late = Expand(narrow, shape=(8192,))
        c = Concat(skip, late, axis=0)
        y = ReduceSum(c)
        return y
    """)
    assert "Concat" in ops(model)
    assert model.memory["activations"] < 4 * (32768 + 8192)


@pytest.mark.parametrize(("batch", "channels", "is_joined"), [(1, 32, True), (2, 32, False), (1, 24, False)])
def test_convolutions_write_their_channel_blocks_into_one_image(batch, channels, is_joined):
    source = onnx_model(
        f"""g (float[{batch},16,8,8] x) => (float[{batch},16,8,8] y) {{
            a = Conv(x, u)
            b = Conv(x, v)
            c = Concat<axis=1>(a, b)
            y = Conv(c, w)
        }}""",
        u=floats(channels, 16, 1, 1),
        v=floats(5, 16, 1, 1, seed=1),
        w=floats(16, channels + 5, 1, 1, seed=2),
    )
    model, inputs = npulab.compile(source), {"x": floats(batch, 16, 8, 8)}
    (last,) = (task for task in data_tasks(model).values() if task.op == "Conv" and "y" in task.nodes)
    assert (last.reads[0].type.layout, bool(last.reads[0].parts)) == ("NC1HWC0", is_joined)
    assert_close(outputs(model, **inputs), runtime_outputs(source, inputs), tolerance=1e-4)


def test_every_policy_gets_the_same_jobs_and_the_same_bound():
    models = [
        built(JOINED, streams=streams, policy=memory) for streams in STREAM_POLICIES for memory in MEMORY_POLICIES
    ]
    assert len({(frozenset(data_tasks(model)), model.step_bound_ns) for model in models}) == 1
    assert all(address(written(model, "a")) != address(written(model, "b")) for model in models)
