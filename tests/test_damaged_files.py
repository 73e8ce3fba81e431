"""No damaged or absurd file ends in a traceback or a hang. `make test-slow` tries 10,000."""

import resource

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import helper

import npulab
from npulab.simulator.program.tensors import dtype_named
from tests.support.damage import GRAPH, Samples, mishap
from tests.support.onnx_models import onnx_model
from tests.support.runs import trained

pytestmark = pytest.mark.usefixtures("blank_timelines")


@pytest.mark.parametrize("count", [150, pytest.param(10_000, marks=pytest.mark.slow)])
def test_files_damaged_at_random_get_a_result_or_a_message(count, tmp_path, tmp_path_factory):
    samples = Samples(tmp_path_factory.mktemp("samples"))
    assert [found for seed in range(count) if (found := mishap(samples, seed, tmp_path))] == []


@pytest.mark.parametrize("count", [50, pytest.param(3_000, marks=pytest.mark.slow)])
def test_so_do_graphs_that_tensorflow_wrote(count, shared, tmp_path, tmp_path_factory):
    samples = Samples(tmp_path_factory.mktemp("samples"), sorted(shared("tensorflow").glob("*.pb")))
    assert [found for seed in range(count) if (found := mishap(samples, seed, tmp_path, {"tensorflow": 1}))] == []


def of_x(nodes, **weights):
    return onnx_model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", **weights)


def with_calls(levels, each):
    """Each function calls the next `each` times."""
    model = of_x("y = own.f0(x)")
    model.opset_import.add(domain="own", version=1)
    for level in range(levels):
        op, domain = (f"f{level + 1}", "own") if level + 1 < levels else ("Neg", "")
        nodes = [helper.make_node(op, [f"v{at}"], [f"v{at + 1}"], domain=domain) for at in range(each)]
        model.functions.append(
            helper.make_function("own", f"f{level}", ["v0"], [f"v{each}"], nodes, model.opset_import)
        )
    return model


def nested(levels):
    text = "y0 = Neg(x)"
    for level in range(levels):
        branches = f"then_branch = t () => (float[2] y{level}) {{ {text} }}, else_branch = e () => (float[2] x) {{ }}"
        text = f"y{level + 1} = If(yes) <{branches}>"
    return of_x(f"{text}  y = Identity(y{levels})", yes=True)


def edited(model, edit):
    edit(model)
    return model


def add_a_million_nodes(model):
    model.graph.MergeFromString(onnx.GraphProto(node=[onnx.NodeProto()]).SerializeToString() * 1_000_000)


LOOP = "y = Loop(two, , x) <other = b (int64 i, bool c, float[2] v) => (bool c, float[2] v) { }>"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_calls(40, 2), "more than 1,000,000 nodes"),
        (lambda: edited(of_x("y = Neg(x)"), add_a_million_nodes), "more than 1,000,000 nodes"),
        (lambda: with_calls(2000, 1), "more than 64 levels of function calls"),
        (lambda: nested(25), "more than 24 levels of branches"),
        (lambda: of_x("y = Expand(x, to)", to=[1 << 47, 2]), r"node 'y' \(Expand\): a tensor of .* is past the limit"),
        (lambda: of_x("y = Unsqueeze(x, axes)", axes=np.arange(40)), "41 dimensions is past the limit"),
        (lambda: of_x("a = ConstantOfShape(n)  b = ReduceSum(a)  y = Add(x, b)", n=[1 << 40]), "for working it out"),
        (
            lambda: edited(of_x("y = Neg(x)"), lambda m: m.opset_import.add(domain="a", version=1 << 40)),
            "names the opset",
        ),
        (lambda: of_x('c = Constant<value_float="a">()  y = Add(x, c)'), "exactly one numeric value"),
        (
            lambda: of_x("a = Expand(x, to)  s = SplitToSequence(a)  y = SequenceAt(s, i)", to=[70_000, 2], i=0),
            "65,536 parts",
        ),
        (lambda: of_x(LOOP, two=2), "it needs one body"),
        (lambda: of_x("y = HannWindow<output_datatype=0>(two)", two=2), "HannWindow"),
    ],
)
def test_an_absurd_model_is_refused_with_its_cause(make, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(make())


@pytest.mark.parametrize("make", [lambda: with_calls(64, 1), lambda: nested(24)])
def test_a_model_at_a_limit_runs(make, tmp_path):
    onnx.save(make(), tmp_path / "m.onnx")
    assert npulab.run(tmp_path / "m.onnx", {"x": np.float32([1, 2])}).outputs["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dim { size: 1 }", "dim { size: 1 } " * 120, "123 dimensions is past the limit"),
        ("dim { size: 2 } } int_val", f"dim {{ size: {1 << 60} }} }} int_val", "is past the limit"),
        (
            'op: "Reshape" input: ["pool", "to"]',
            'op: "StridedSlice" input: ["pool", "long", "long", "long"]',
            "subscripts",
        ),
    ],
)
def test_an_absurd_tensorflow_graph_is_refused_with_its_cause(tmp_path, old, new, message):
    ones = "tensor { dtype: DT_INT32 tensor_shape { dim { size: 1000000 } } int_val: 1 }"
    long = f'node {{ name: "long" op: "Const" attr {{ key: "value" value {{ {ones} }} }} }}'
    (tmp_path / "g.pbtxt").write_text(GRAPH.replace(old, new) + long)
    with pytest.raises(npulab.InputError, match=message):
        npulab.run(tmp_path / "g.pbtxt", outputs="y")


def test_a_run_that_needs_more_than_the_process_may_have_says_so_first(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 20, 1 << 20))
    with pytest.raises(npulab.InputError, match=r"may use 1\.00 MiB; try --timing-only"):
        npulab.run(onnx_model("g (float[512,512] x) => (float[512,512] y) { y = Neg(x) }"))


@pytest.mark.parametrize(
    ("text", "options", "cap_mib"),
    [
        pytest.param("g (float[512,512] x) => (float[512,512] y) { y = Neg(x) }", {}, 5, id="beside the pools"),
        pytest.param(
            "g (float[N,512] x) => (float y) { y = ReduceSum(x) }", {"input_shapes": "x:1~512,512"}, 2.5, id="dynamic"
        ),
    ],
)
def test_the_need_counts_the_arrays_that_the_host_holds(monkeypatch, text, options, cap_mib):
    """Each large tensor takes 1 MiB, as an array, where it is staged, and on the device."""
    monkeypatch.setattr(resource, "getrlimit", lambda _: (int(cap_mib * 2**20),) * 2)
    with pytest.raises(npulab.InputError, match="a full run keeps at least"):
        npulab.run(onnx_model(text), **options)


def test_a_name_that_numpy_would_parse_is_no_dtype():
    with pytest.raises(ValueError, match="not a dtype"):
        dtype_named("f4,(")


@pytest.mark.parametrize(
    ("kind", "column", "value", "message"),
    [
        ("kernel", "rank", -7, "a task is on rank -7 of 2"),
        ("kernel", "rank", 2**31 - 1, "a task is on rank 2147483647 of 2"),
        ("copy", "stream", -7, "a task is on stream -7"),
        ("kernel", "op", None, "a kernel has the op None"),
        ("kernel", "engine", "x", "and the engine 'x'"),
        ("kernel", "engine", "copy", "and the engine 'copy'"),
        ("kernel", "input_types", [None], "None in input_types is not the type of a tensor"),
        ("copy", "output_types", ["x[2]"], r"'x\[2\]' in output_types is not the type of a tensor"),
        ("collective", "group", None, "in group None, of which it is no member"),
        ("collective", "group", 9, "in group 9, of which it is no member"),
        ("collective", "exchange", None, "a collective has the exchange None"),
        ("collective", "exchange", "x", "a collective has the exchange 'x'"),
        ("collective", "dtype", "x", "a collective has the dtype 'x'"),
    ],
)
def test_a_run_with_an_impossible_task_is_damaged(tmp_path, kind, column, value, message):
    run = trained(layers=1)
    run.save(tmp_path)
    rows = run.tasks.to_pylist()
    next(row for row in reversed(rows) if row["kind"] == kind)[column] = value
    pq.write_table(pa.Table.from_pylist(rows, run.tasks.schema), tmp_path / "tasks.parquet")
    with pytest.raises(npulab.InputError, match=f"is damaged: .*{message}"):
        npulab.Run.load(tmp_path)


def test_a_run_whose_stand_in_has_no_rows_is_damaged(tmp_path):
    trained(layers=1).save(tmp_path)
    pq.write_table(pa.table({"rank": [0, 1], "simulated_as": [0, 2]}), tmp_path / "ranks.parquet")
    with pytest.raises(npulab.InputError, match="lack some steps"):
        npulab.Run.load(tmp_path)
