"""Buffers that must be cleared, adjacent, fixed or joined."""

import numpy as np
import pytest

import npulab
from npulab.simulator.program.tasks import CollectiveTask, Pool, Role
from tests.support.builds import data_tasks, op_types, ran, spans, stream_of
from tests.support.onnx_models import floats, of_x_and_z, onnx_model
from tests.support.proofs import OPTIMISED

ALL_REDUCE = "npulab.AllReduce<groups=[0,1]>"


def total(ranks, name):
    return sum(rank[name] for rank in ranks)


@pytest.mark.parametrize("options", [{}, OPTIMISED])
@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [("", ["sum"]), ("again = Identity(sum)", ["sum", "again"]), ("kept = npulab.Assign(held, sum)", ["kept"])],
    ids=["directly", "twice", "through an update"],
)
def test_what_an_atomic_kernel_adds_to_is_zeroed_in_every_run(proven, nodes, outputs, options):
    declared = ", ".join(f"float[4] {name}" for name in outputs)
    source = onnx_model(f"""g (int64[3,1] at, float[3] x, float[4] held) => ({declared}) {{
        sum = npulab.ScatterSum<shape=[4]>(at, x)
        {nodes}
    }}""")
    sums = iter(np.float32([[3, 0, 4, 0], [0, 2, 0, 5]]))
    proof = proven(
        source,
        lambda **_: dict.fromkeys(outputs, next(sums)),
        inputs=[{"at": at, "x": [1.0, 2.0, 4.0]} for at in ([[0], [0], [2]], [[3], [1], [-1]])],
        buffers={"held": np.ones(4, np.float32)},
        **options,
    )
    for run in proof.runs:
        clear, kernel = spans(run, *ran(run, "memset"), *ran(run, op="ScatterAdd"))
        assert clear.stop <= kernel.start


@pytest.mark.parametrize("buffers", [{}, {"x": floats(2, 3), "z": floats(2, 3, seed=1)}], ids=["sent", "caller-owned"])
def test_a_collective_works_on_adjacent_copies_and_its_inputs_are_preserved(proven, buffers):
    source = of_x_and_z(
        f"p, q = {ALL_REDUCE}(x, z) a = Relu(p) b = Relu(q) y = Sub(x, z)", "float[] a, float[] b, float[] y"
    )

    def reference(*ranks):
        a, b = (np.maximum(total(ranks, name), 0) for name in "xz")
        return [{"a": a, "b": b, "y": rank["x"] - rank["z"]} for rank in ranks]

    proof = proven([source] * 2, reference, buffers=buffers, inputs=[[{}, {}]] * 2 if buffers else None)
    (reduce,) = (task for task in proof.model.tasks() if isinstance(task, CollectiveTask))
    for first, second in (reduce.reads, reduce.writes):
        assert (second.region, second.offset) == (first.region, first.offset + 512)
        assert proof.model.program.regions[first.region].pool is Pool.P2P
    np.testing.assert_equal(proof.buffers, buffers)


def test_the_step_waits_for_a_collective_on_a_side_stream(proven):
    source = of_x_and_z(f"a = Add(x, z) y = {ALL_REDUCE}(a) other = Neg(x)", "float[2,3] y, float[2,3] other")
    proof = proven(
        [source] * 2,
        lambda *ranks: [{"y": total(ranks, "x") + total(ranks, "z"), "other": -rank["x"]} for rank in ranks],
        directives={"streams": {"attached": {"y": {"key": "side"}}}},
    )
    assert stream_of(proof.model)["y"] != stream_of(proof.model)["a"]
    assert spans(proof.runs[0], "y")[0].stop <= max(proof.runs[0].steps["end_ns"].to_pylist())


@pytest.mark.parametrize("options", [{}, OPTIMISED])
def test_each_product_of_a_group_is_summed_while_the_next_is_computed(proven, streams, options):
    source = onnx_model("""g (float[256,256] a, float[512,512] b, float[256,256] u, float[512,512] v)
        => (float[] y, float[] z) {
        [group] y, z = npulab.GroupedMatMulAllReduce<groups=[0,1]>(a, b, u, v)
    }""")

    def reference(*ranks):
        return [{name: sum(rank[x] @ rank[w] for rank in ranks) for name, x, w in ("yau", "zbv")}] * 2

    proof = proven([source] * 2, reference, **options)
    first_sum, second_product = spans(npulab.run(proof.model, timing_only=True), "group/sum0", "group/product1")
    assert (max(first_sum.start, second_product.start) < min(first_sum.stop, second_product.stop)) == (
        streams != "single"
    )


@pytest.mark.parametrize(
    "feed",
    ["p = Identity(x)", "h = Add(x, x) p = Sub(h, x)", "a = Add(x, x) b = Add(z, z) p = Concat<axis=0>(a, b)"],
    ids=["an input", "Adds", "a join"],
)
@pytest.mark.parametrize("readers", ["y = Neg(drawn)", "n = Neg(drawn) y = Min(n, drawn)"], ids=["one", "two"])
def test_a_fixed_random_kernel_keeps_its_addresses_when_the_rest_moves(proven, feed, readers):
    """Its probabilities are 0 or 1, so its draws are known."""
    source = onnx_model(f"g (float[8] x, float[8] z) => (float[] y) {{ {feed} drawn = Bernoulli(p) {readers} }}")
    is_joined = "Concat" in feed
    certain = [np.float32(floats(8, seed=seed) > 0) / (2 if is_joined else 1) for seed in range(4)]
    proof = proven(
        source,
        lambda x, z: {"y": -2 * np.concatenate([x, z]) if is_joined else -x},
        inputs=[{"x": x, "z": z} for x, z in (certain[:2], certain[2:])],
        directives={"memory": {"nodes": {"drawn": {"fixed": True}}}},
    )

    def addresses(run, name):
        (task,) = (row["task"] for row in run.tasks.to_pylist() if (row["name"], row["kind"]) == (name, "kernel"))
        return [row["address"] for row in run.accesses.to_pylist() if row["task"] == task]

    first, second = proof.runs
    assert addresses(first, "drawn") == addresses(second, "drawn")
    assert addresses(first, "y")[-1] != addresses(second, "y")[-1]


@pytest.mark.parametrize(
    ("more", "tasks"),
    [("", []), (", float[2,4] a", ["Concat"]), (", float[4,4] again", ["Copy"])],
    ids=["zero-copy", "a part is an output too", "returned twice"],
)
def test_two_results_are_joined_in_the_output_with_no_task_where_that_is_possible(proven, more, tasks):
    source = onnx_model(f"""g (float[2,4] x, float[2,4] z) => (float[4,4] y{more}) {{
        a = Add(x, z)
        b = Add(z, z)
        y = Concat<axis=0>(a, b)
        again = Identity(y)
    }}""")
    model = proven(source).model
    assert sorted(op_types(model)) == ["Add", "Add", *tasks]
    assert model.program.regions[data_tasks(model)["a"].writes[0].region].role is Role.OUTPUTS
