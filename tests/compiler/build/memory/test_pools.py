"""What nodes ask of memory: pools, special sizes, workspaces, cleared accumulators and fixed addresses."""

from dataclasses import replace

import numpy as np
import pytest

import npulab
from npulab.compiler.graph import Graph, Origin, Weight, origin
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.collectives import AllReduce
from npulab.compiler.ops.indexing import Gather, GatherGrad
from npulab.compiler.ops.storage import Clear, Constant, Input
from npulab.simulator.program.tasks import Pool
from npulab.simulator.program.tensors import TensorType
from tests.support.builds import data_tasks, lanes, unoptimised
from tests.support.devices import device_with
from tests.support.placing import built, counting, ops, outputs, region_of, written

CHAIN = """
    x = Input(type=f32[250])
    a = Neg(x)
    v = Reshape(a, shape=(10, 25))
    b = Transpose(v)
    y = Abs(b)
    return y
"""
X = counting(250)
Y = abs(X).reshape(10, 25).T


def asking(text=CHAIN, **nodes):
    return built(text, {"nodes": nodes})


def addresses(run):
    return {row["tensor"]: row["address"] for row in run.accesses.to_pylist() if row["pool"] == "hbm"}


@pytest.mark.parametrize("pool", ["p2p", "host", "svm"])
def test_the_pool_that_a_reader_needs_is_carried_back_through_views_to_the_producer(pool):
    model, plain = asking(b={"input_pool": pool}), asking()
    assert (ops(model), region_of(model, written(model, "a")).pool) == (ops(plain), pool)
    assert (model.memory[pool] - plain.memory[pool], model.memory["activations"]) == (1536, 1536)
    np.testing.assert_array_equal(outputs(model, x=X)["y"], Y)


@pytest.mark.parametrize(
    ("nodes", "tasks"),
    [
        pytest.param({"a": {"input_pool": "svm"}}, ["a/copy", "a", "b", "y"], id="the caller's input"),
        pytest.param({"y": {"output_pool": "svm"}}, ["a", "b", "y", "y/copy"], id="the caller's output"),
        pytest.param({"a": {"output_pool": "p2p"}, "b": {"input_pool": "svm"}}, ["a", "b/copy", "b", "y"], id="two"),
        pytest.param({"a": {"output_pool": "svm"}, "b": {"input_pool": "svm"}}, ["a", "b", "y"], id="both agree"),
        pytest.param({"*": {"input_pool": "hbm"}}, ["a", "b", "y"], id="where they are anyway"),
        pytest.param({"a": {"fixed": True}}, ["a/copy", "a", "b", "y"], id="a fixed reader of an input"),
        pytest.param({"y": {"fixed": True}}, ["a", "b", "y", "y/copy"], id="a fixed writer of an output"),
    ],
)
def test_a_buffer_that_cannot_meet_two_demands_is_copied(nodes, tasks):
    model = asking(**nodes)
    assert lanes(model) == [tasks]
    np.testing.assert_array_equal(outputs(model, x=X)["y"], Y)


@pytest.mark.parametrize("source", ["Constant(weight=f32[2](3))", "Variable(initial=f32[2](3), name='w')"])
@pytest.mark.parametrize("wish", [{"input_pool": "svm"}, {"input_bytes": 4096}])
def test_a_weight_neither_moves_nor_grows(source, wish):
    model = asking(f"x = Input(type=f32[2])\na = Neg(x)\nw = {source}\ny = Add(a, w)\nreturn y", y=wish)
    assert ops(model) == ["Neg", "Copy", "Add"]
    assert outputs(model, x=np.float32([1, 2]))["y"].tolist() == [2, 1]


def test_a_pool_that_is_too_small_is_named():
    with pytest.raises(npulab.InputError, match=r"needs 1\.50 KiB of P2P memory"):
        built(CHAIN, {"nodes": {"b": {"input_pool": "p2p"}}}, device=device_with(p2p_bytes=1024))


@pytest.mark.parametrize(
    ("nodes", "activations", "io"),
    [
        ({}, 2 * 1536, 2 * 1536),
        ({"b": {"input_bytes": 4096}}, 4608 + 1536, 2 * 1536),
        ({"a": {"output_bytes": 4096}}, 4608 + 1536, 2 * 1536),
        ({"a": {"input_bytes": 4096}}, 2 * 1536, 4608 + 1536),
        ({"y": {"output_bytes": 4096}}, 2 * 1536, 4608 + 1536),
        ({"*": {"input_bytes": 8, "output_bytes": 8}}, 2 * 1536, 2 * 1536),
    ],
)
def test_a_special_size_reaches_the_buffer_whichever_side_asks_for_it(nodes, activations, io):
    model = asking(**nodes)
    assert (model.memory["activations"], model.memory["io"]) == (activations, io)
    np.testing.assert_array_equal(outputs(model, x=X)["y"], Y)


def test_a_tensor_with_a_special_size_is_copied_into_a_group():
    text = "x = Input(type=f32[2])\na = Neg(x)\nb = Abs(x)\np, q = AllReduce(a, b, groups=((0, 1),))\ny = Sub(q, p)"
    model = asking(f"{text}\nreturn y", a={"output_bytes": 4096})
    assert ops(model) == ["Neg", "Abs", "Copy", "AllReduce", "Sub"]
    assert outputs(model, x=np.float32([1, 2]))["y"].tolist() == [4, 8]


def test_a_workspace_rounds_to_512_and_lives_for_its_node_alone():
    model = asking(a={"workspaces": [1000, 1]}, y={"workspaces": [1536]})
    assert [space.type.nbytes for space in data_tasks(model)["a"].workspaces] == [1000, 1]
    assert model.memory["activations"] == 2 * 1536
    assert asking(b={"workspaces": [513]}).memory["activations"] == 2 * 1536 + 1024
    np.testing.assert_array_equal(outputs(model, x=X)["y"], Y)


def test_a_collectives_workspace_is_no_part_of_its_group():
    text = "x = Input(type=f32[2])\np, q = AllReduce(x, x, groups=((0, 1),))\ny = Add(p, q)\nreturn y"
    model = asking(text, AllReduce={"workspaces": [100, 100]})
    assert outputs(model, x=np.float32([1, 2]))["y"].tolist() == [4, 8]


@pytest.mark.parametrize("wish", [{"workspaces": [100]}, {"appended_workspaces": [100]}, {"output_bytes": 1100}])
def test_scratch_memory_on_top_of_a_live_tensor_spoils_the_result_and_fails_the_check(wish):
    model = asking(b=wish)
    task = data_tasks(model)["b"]
    spoiling = replace(task, workspaces=(replace(task.workspaces[0], region=0, offset=task.writes[0].offset),))
    streams = (tuple(spoiling if each is task else each for each in model.program.streams[0]),)
    run = npulab.run(replace(model, program=replace(model.program, streams=streams)), {"x": X})
    assert np.isnan(run.outputs["y"]).any()
    assert run.summary["violations"]


def test_appended_workspaces_take_each_streams_largest_need_between_activations_and_the_callers_buffers():
    text = """
        x = Input(type=f32[200])
        A = Tile(x, repeats=(10,))
        B = ReduceSum(A)
        C = Cast(A, to=f64)
        return B, C
    """
    sizes = {"A": [100, 600], "B": [1000], "C": [512]}
    nodes = {name: {"appended_workspaces": own} for name, own in sizes.items()}
    before, after = (built(text, {"nodes": each}, labels={"C": "side"}, streams="engine") for each in ({}, nodes))
    assert lanes(after) == [["A", "B"], ["C"]]
    assert (before.memory["activations"], after.memory["activations"]) == (8192, 8192 + 2048)
    old, new = (addresses(npulab.run(model)) for model in (before, after))
    spaces = ["A/workspace0", "A/workspace1", "B/workspace0", "C/workspace0"]
    assert [new[name] for name in spaces] == [8192, 8704, 8192, 9728]
    assert (old["x"], new["x"], old["A"], new["A"]) == (8192, 10240, 0, 0)


def accumulating(*destinies):
    """Each sums the rows of its input in cleared memory, and hands the sum to an op or straight to the caller."""
    table = TensorType(np.dtype(np.float32), (1, 250))
    with origin(Origin("x", ("x",))):
        x = Input(table.with_shape((3, 250)))()
    rows, results, previous = Constant(Weight.of([0, 0, 0]))(), {}, []
    for number, destiny in enumerate(destinies):
        total = GatherGrad(Gather())(Clear(table)(), rows, x, after=previous)
        results[f"y{number}"] = destiny(total) if destiny else total
        previous = [results[f"y{number}"].node]
    return Graph((x,), results)


@pytest.mark.parametrize(
    ("destinies", "policy", "clears", "activations"),
    [
        ([Neg()] * 3, "gathered", [3], 3 * 1536),
        ([Neg()] * 3, "separate", [1, 1, 1], 1536),
        ([Neg(), None, Neg()], "gathered", [2, 1], 2 * 1536),
        ([Neg(), AllReduce(((0,),)), Neg(), AllReduce(((0,),))], "gathered", [2, 2], 2 * 1536),
    ],
    ids=["gathered", "separate", "an output has its own", "P2P apart"],
)
def test_accumulators_are_cleared_in_every_step(destinies, policy, clears, activations):
    model = unoptimised(accumulating(*destinies), streams="single", directives={"memory": {"clears": policy}})
    memsets = [task for task in data_tasks(model).values() if task.kind == "memset"]
    assert ([len(task.writes) for task in memsets], model.memory["activations"]) == (clears, activations)
    assert all(len({region_of(model, write).pool for write in task.writes}) == 1 for task in memsets)
    x = counting(3, 250)
    for result in outputs(model, x=x).values():
        np.testing.assert_array_equal(abs(result), abs(x.sum(0, keepdims=True)))


def test_the_checker_notices_an_accumulator_that_a_gathered_clear_leaves_out():
    model = unoptimised(accumulating(Neg(), Neg()), streams="single")
    tasks = (
        replace(task, writes=task.writes[:1]) if task.kind == "memset" else task for task in model.program.streams[0]
    )
    verdict = npulab.check(replace(model, program=replace(model.program, streams=(tuple(tasks),))))
    assert [finding.rule for finding in verdict.violations] == ["uncleared accumulator"]


def test_the_buffers_of_a_fixed_node_stay_put_when_the_rest_moves():
    text = CHAIN.replace("y = Abs(b)", "c = Abs(b)\ny = Relu(c)")
    model, runtime = asking(text, b={"fixed": True, "workspaces": [64]}), npulab.Runtime()
    loaded = runtime.load(model)
    used = runtime.chips[0].pools.used[Pool.HBM]
    before = npulab.run(loaded, {"x": X})
    runtime.move(loaded)
    after = npulab.run(loaded, {"x": X})
    stayed = {name for name, start in addresses(before).items() if addresses(after)[name] == start}
    assert stayed == {"a", "b", "b/workspace0"}
    assert (after.summary["violations"], runtime.chips[0].pools.used[Pool.HBM]) == ([], used)
    np.testing.assert_array_equal(after.outputs["y"], Y)
