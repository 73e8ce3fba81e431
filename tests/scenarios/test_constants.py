"""Constants and variables."""

import numpy as np
import pytest

import npulab
from npulab import ops
from npulab.simulator.program.tasks import Role
from tests.support.builds import data_tasks, op_types, ran
from tests.support.onnx_models import floats, onnx_model, with_weight_files

V = 'v = npulab.Variable<name="v", initial=float[2] {1, 2}>()'

W = floats(2, 1024)


@pytest.mark.parametrize(
    "other", ["Constant<value=float[2] {10, 20}>()", "npulab.Variable<initial=float[2] {10, 20}>()"]
)
def test_a_second_graph_finds_a_variable_by_its_name(proven, other):
    first = onnx_model(f"""g () => (float[2] y) {{
        {V}
        other = {other}
        sum = Add(v, other)
        y = npulab.Assign(v, sum)
    }}""")
    totals = iter(np.float32([[11, 22], [21, 42]]))
    runtime = proven(first, lambda: {"y": next(totals)}).runtime
    second = onnx_model(f"g (float[2] x) => (float[2] y) {{ {V} y = Add(v, x) }}")
    proven(second, lambda x: {"y": x + np.float32([21, 42])}, runtime=runtime)
    assert set(runtime.variables()) == ({"v", "other"} if "Variable" in other else {"v"})


def test_an_assignment_that_no_output_reads_runs_and_its_value_persists(proven):
    source = onnx_model(f"""g (float[2] x) => (float[2] y) {{
        {V}
        y = Add(v, x)
        unread = npulab.Assign(v, y)
    }}""")
    totals = iter(np.float32([[11, 22], [111, 222]]))
    proof = proven(source, lambda x: {"y": next(totals)}, inputs=[{"x": [10.0, 20.0]}, {"x": [100.0, 200.0]}])
    assert data_tasks(proof.model)["unread"].op == "Assign"
    assert proof.runtime.variables()["v"].tolist() == [111, 222]


@pytest.mark.parametrize("node", ["<initial=1.5>()", "()", "<initial=float[1] {1}>(x)", "<initial=float {1}, n=1>()"])
def test_a_variable_that_is_declared_wrongly_is_a_clear_error(node):
    with pytest.raises(npulab.InputError, match=r"node 'y' \(Variable\): it takes no inputs, a tensor as `initial`"):
        npulab.compile(onnx_model(f"g (float[1] x) => (float[1] y) {{ y = npulab.Variable{node} }}"))


@pytest.mark.parametrize("half", [3, 8], ids=["split by a kernel", "read where they lie"])
def test_the_slices_of_a_variable_are_right_and_it_is_unharmed(proven, half):
    values = np.arange(2 * half, dtype=np.float32)
    source = onnx_model(f"""g (float[{half}] x) => (float[{half}] y) {{
        v = npulab.Variable<initial=float[{2 * half}] {{{", ".join(map(str, values))}}}>()
        low, high = Split<num_outputs=2>(v)
        a = Add(low, x)
        y = Mul(high, a)
    }}""")
    proof = proven(source, lambda x: {"y": values[half:] * (values[:half] + x)})
    assert ("Split" in op_types(proof.model)) == (half == 3)
    assert proof.runtime.variables()["v"].tolist() == values.tolist()


def test_weights_in_files_come_out_alone_and_beside_a_variable(proven, tmp_path):
    source = onnx_model(
        "g () => (float[2,1024] w, float[2,1024] y) { v = npulab.Variable<initial=float[2,1] {1, 2}>() y = Add(v, u) }",
        w=W,
        u=2 * W,
    )
    proof = proven(with_weight_files(source, tmp_path), lambda: {"w": W, "y": 2 * W + np.float32([[1], [2]])})
    assert sorted(op_types(proof.model)) == ["Add", "Copy"]


def test_two_weights_that_a_control_edge_joins_are_read_from_their_files_once(proven, tmp_path):
    x = ops.Input("x", W.shape)
    u = ops.Constant(2 * W, name="u").after(w := ops.Constant(W, name="w"))
    graph = ops.graph([x], {"w": w, "y": ops.Add(x, u)})
    proof = proven(graph, lambda x: {"w": W, "y": x + 2 * W}, directives={"memory": {"weight_files": "separate"}})
    with proof.runtime.load(proof.model) as loaded:
        npulab.run(loaded)
        for file in (files := list((tmp_path / "weight").iterdir())):
            file.unlink()
        assert (len(files), npulab.run(loaded).outputs["w"].tolist()) == (2, W.tolist())
    with pytest.raises(npulab.InputError, match=r"keeps weight '[wu]' in weight/\w+, which is missing"):
        npulab.compile(tmp_path / "rank0.npum")


def test_a_source_model_whose_weight_file_is_missing_is_a_clear_error(tmp_path):
    path = with_weight_files(onnx_model("g () => (float[2,1024] w) {}", w=W), tmp_path)
    (tmp_path / "w").unlink()
    with pytest.raises(npulab.InputError, match="'w'"):
        npulab.run(path)


def test_a_constant_in_the_callers_memory_is_read_there_and_outlives_the_model(proven):
    proof = proven(
        onnx_model("g (float[2,1024] held) => (float[2,1024] held) {}"), inputs=[{}, {}], buffers={"held": W}
    )
    (copy,) = data_tasks(proof.model).values()
    assert proof.model.program.regions[copy.reads[0].region].role is Role.BORROWED
    assert "upload held" not in ran(proof.runs[0])
    assert proof.buffers["held"].tolist() == W.tolist()
