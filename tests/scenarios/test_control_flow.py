"""Control flow that the device steers alone."""

import numpy as np
import pytest

from npulab import ops
from npulab.simulator.program.tasks import Jump, Label
from tests.support.builds import ran
from tests.support.onnx_models import floats, onnx_model
from tests.support.proofs import OPTIMISED

X = np.float32([1, -2, 3])


def flagged(*flags):
    return [{"flag": flag, "x": X * number} for number, flag in enumerate(flags, 1)]


def flag_and_x():
    return ops.Input("flag", (), bool), ops.Input("x", (3,))


def number(value, dtype=np.float32):
    return ops.Constant(np.array(value, dtype))


def count_to(limit, *values):
    return ops.While(
        *values,
        cond=lambda count, *_: ops.Less(count, number(limit)),
        body=lambda count, *others: [ops.Add(count, number(1), name="more"), *others],
        name="count",
    )


@pytest.mark.parametrize("kind", ["If", "Case"])
def test_calls_nested_twice_and_inside_a_branch_pass_each_input_to_its_place(proven, kind):
    def inner(b, a):
        return ops.Sub(a, b), ops.Div(a, b)

    def called(a, b):
        call = ops.Call(b, a, body=lambda a, b: [(made := ops.Call(a, b, body=inner))[1], made[0]])
        return call[1], call[0]

    index, a, b = ops.Input("index", (), "i32"), ops.Input("a", (3,)), ops.Input("b", (3,))
    if kind == "If":
        chosen = ops.If(index, a, b, then_branch=called, else_branch=inner)
    else:
        chosen = ops.Case(index, a, b, branches=[inner, called])

    def reference(index, a, b):
        return {"difference": a - b, "ratio": a / b} if index else {"difference": b - a, "ratio": b / a}

    inputs = [{"index": index, "a": X, "b": X * X} for index in (0, 1)]
    proven(ops.graph([index, a, b], {"difference": chosen[0], "ratio": chosen[1]}), reference, inputs=inputs)


def test_only_the_chosen_branch_runs(proven):
    def doubled(query):
        return lambda x, factor: ops.Mul(ops.Reshape(query(x), [1]), factor, name="asked")

    queries = [ops.Shape, lambda x: ops.Size(ops.Shape(x)), lambda x: ops.Size(ops.Concat(x, x, axis=0))]
    index, x, factor = ops.Input("index", (), "i32"), ops.Input("x", (3,)), ops.Input("factor", (1,), "i64")
    graph = ops.graph(
        [index, x, factor], {"y": ops.Case(index, x, factor, branches=list(map(doubled, queries)), name="c")}
    )
    inputs = [{"index": index, "x": X, "factor": [2]} for index in (0, 1, 2, 7, -1)]
    proof = proven(graph, lambda index, **_: {"y": np.int64([{0: 6, 1: 2}.get(index, 12)])}, inputs=inputs)
    assert [ran(run, "kernel") for run in proof.runs] == [[f"c/branches{taken}/asked"] for taken in (0, 1, 2, 2, 2)]


def test_a_constant_that_a_branch_gives_is_never_overwritten(proven):
    flag, x = flag_and_x()
    table = ops.Constant(np.float32([5, 6, 7]))
    chosen = ops.If(flag, ops.Add(x, x), table, then_branch=lambda _, given: given, else_branch=ops.Add)
    graph = ops.graph([flag, x], {"y": ops.Add(ops.Add(chosen, x), x)})
    proven(
        graph, lambda flag, x: {"y": np.float32([5, 6, 7]) + x * (2 if flag else 4)}, inputs=flagged(True, False, True)
    )


@pytest.mark.parametrize("options", [{}, OPTIMISED | {"precision": "fp16"}])
def test_an_empty_branch_and_one_that_only_has_an_effect_both_end(proven, options):
    def store(variable, value):
        ops.Assign(variable, value)
        return []

    flag, x = flag_and_x()
    ops.If(flag, ops.Variable("v", X * 0), x, then_branch=store, else_branch=lambda *_: [])
    graph = ops.graph([flag, x], {"y": ops.Neg(x)})
    proof = proven(graph, lambda flag, x: {"y": -x}, inputs=flagged(False, True, False), **options)
    assert proof.runtime.variables()["v"].tolist() == (X * 2).tolist()


@pytest.mark.parametrize("kind", ["If", "Case"])
def test_a_callers_buffer_is_written_only_when_that_branch_is_taken(proven, kind):
    def writing(held, x):
        return ops.Assign(held, ops.Add(held, x))

    def reading(held, x):
        return ops.Sub(held, x)

    index, x, held = ops.Input("flag", (), "i32"), ops.Input("x", (3,)), ops.Input("held", (3,))
    if kind == "If":
        chosen = ops.If(index, held, x, then_branch=writing, else_branch=reading)
    else:
        chosen = ops.Case(index, held, x, branches=[reading, writing])
    graph = ops.graph([index, x, held], {"y": chosen, "later": ops.Mul(held, chosen)})

    def reference(flag, x, held):
        y = held + x if flag else held - x
        return {"y": y, "later": (y if flag else held) * y}

    proof = proven(graph, reference, inputs=flagged(0, 1, 0), buffers={"held": np.ones(3, np.float32)})
    assert proof.buffers["held"].tolist() == (1 + 2 * X).tolist()


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_nested_ifs_agree_on_dtypes_at_each_boundary(proven, precision):
    source = onnx_model(
        """g (bool outer, bool inner, float[16,32] x) => (float[16,32] y) {
            h = MatMul(x, w)
            c = If<then_branch=t() => (float[16,32] a) {
                    a = If<then_branch=tt() => (float[16,32] p) { p = MatMul(h, w) },
                           else_branch=te() => (float[16,32] q) { q = Identity(h) }>(inner)
                }, else_branch=e() => (float[16,32] b) { b = Relu(h) }>(outer)
            y = MatMul(c, w)
        }""",
        w=floats(32, 32),
    )
    inputs = [
        {"outer": np.array(a), "inner": np.array(b), "x": floats(16, 32)} for a in (True, False) for b in (True, False)
    ]
    proof = proven(source, inputs=inputs, precision=precision, tolerance=3e-3, **OPTIMISED)
    products = [task.reads[0].type.dtype for task in proof.model.tasks() if getattr(task, "op", "") == "MatMul"]
    assert products == [np.float16 if precision == "fp16" else np.float32] * 3
    assert len(proof.model.weights) == 1


@pytest.mark.parametrize("is_called", [False, True])
def test_a_counting_loop_makes_no_trip_one_or_many(proven, is_called):
    x = ops.Input("x", ())
    y = ops.Call(x, body=lambda x: count_to(5, x)) if is_called else count_to(5, x)
    inputs = [{"x": start} for start in (7.0, 4.0, 0.0)]
    proof = proven(ops.graph([x], {"y": y}), lambda x: {"y": np.float32(max(x, 5))}, inputs=inputs)
    trips = [sum(name.endswith("body/more") for name in ran(run, "kernel")) for run in proof.runs]
    checks = [sum("cond/" in name for name in ran(run, "kernel")) for run in proof.runs]
    assert (trips, checks) == ([0, 1, 5], [1, 2, 6])


def test_a_loop_counts_in_the_callers_buffer(proven):
    limit, held = ops.Input("limit", ()), ops.Input("held", ())
    loop = ops.While(
        held, limit, cond=ops.Less, body=lambda held, limit: [ops.Assign(held, ops.Add(held, number(1))), limit]
    )
    inputs = [{"limit": limit} for limit in (3.0, 2.0, 4.0)]
    graph = ops.graph([limit, held], {"y": loop[0]})
    proof = proven(
        graph, lambda limit, held: {"y": np.float32(max(limit, held))}, inputs=inputs, buffers={"held": np.float32(0)}
    )
    assert proof.buffers["held"] == 4


def test_two_loops_that_swap_their_values_clobber_neither(proven):
    def swapping(trips, a, b):
        loop = ops.While(
            trips, a, b, cond=lambda left, *_: left, body=lambda left, a, b: [ops.Sub(left, number(1)), b, a]
        )
        return loop[1], loop[2]

    first, second, a, b = (ops.Input(name, shape) for name, shape in {"m": (), "n": (), "a": (3,), "b": (3,)}.items())
    y, z = swapping(second, *swapping(first, a, b))
    inputs = [{"m": m, "n": n, "a": X, "b": -2 * X} for m, n in [(0.0, 0.0), (1.0, 0.0), (3.0, 2.0), (3.0, 3.0)]]
    graph = ops.graph([first, second, a, b], {"y": y, "z": z})
    proven(graph, lambda m, n, a, b: {"y": b, "z": a} if (m + n) % 2 else {"y": a, "z": b}, inputs=inputs)


def test_branches_and_loops_become_labels_and_the_host_takes_no_part(proven):
    flag, x = ops.Input("flag", (), bool), ops.Input("x", ())
    chosen = ops.If(ops.Identity(flag), x, then_branch=lambda x: count_to(3, x), else_branch=ops.Neg)
    inputs = [{"flag": flag, "x": 1.0} for flag in (True, False)]
    proof = proven(
        ops.graph([flag, x], {"y": chosen}), lambda flag, x: {"y": np.float32(3 if flag else -1)}, inputs=inputs
    )
    labels = [task.label for task in proof.model.tasks() if isinstance(task, Label)]
    assert sorted(labels) == list(range(len(labels)))
    assert [task.loop for task in proof.model.tasks() if isinstance(task, Jump) and task.index] == [False, True]
    assert ran(proof.runs[0], stream=-1) == ran(proof.runs[1], stream=-1)


def test_the_dead_side_of_a_switch_runs_nothing(proven):
    flag, x = flag_and_x()
    switch = ops.Switch(x, flag)
    twice = ops.Add(switch[1], switch[1], name="twice")
    merged = ops.Merge(ops.Neg(switch[0], name="negated"), ops.Add(twice, switch[1], name="thrice"), name="m")
    sizes = ops.Merge(ops.Shape(ops.Concat(twice, twice, axis=0)), ops.Shape(switch[0]))
    graph = ops.graph([flag, x], {"y": merged[0], "side": merged[1], "size": sizes[0]})

    def reference(flag, x):
        return {"y": 3 * x if flag else -x, "side": np.int32(flag), "size": np.int64([6 if flag else 3])}

    proof = proven(graph, reference, inputs=flagged(True, False))
    assert [[name.rpartition("/")[2] for name in ran(run, "kernel")] for run in proof.runs] == [
        ["twice", "thrice"],
        ["negated"],
    ]


@pytest.mark.parametrize("streams", ["auto", "engine"])
def test_an_if_runs_beside_other_streams_and_wakes_its_own(proven):
    def on_the_cpu(x):
        return ops.Cast(ops.Neg(ops.Cast(x, to="f64")), to="f32")

    def two_engines(x):
        return ops.Add(on_the_cpu(x), ops.Softmax(x))

    flag, x = ops.Input("flag", (), bool), ops.Input("x", (256, 256))
    chosen = ops.If(flag, x, then_branch=two_engines, else_branch=ops.Relu)
    graph = ops.graph([flag, x], {"y": chosen, "beside": on_the_cpu(ops.Abs(x))})

    def reference(flag, x):
        softmax = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        return {"y": softmax - x if flag else np.maximum(x, 0), "beside": -abs(x)}

    proof = proven(graph, reference, inputs=[{"flag": flag, "x": floats(256, 256)} for flag in (True, False)])
    (woken,) = proof.model.program.dormant
    assert [bool(ran(run, stream=woken)) for run in proof.runs] == [True, False]
