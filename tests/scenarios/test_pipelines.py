"""Pipelines, with a rank for each stage."""

import pytest

import npulab
from tests.support.builds import ran
from tests.support.onnx_models import of_x_and_z


def send(name, source, target):
    return f"= npulab.Send<source={source}, target={target}>({name})\n"


def receive(name, source, target):
    return f"{name} = npulab.Recv<source={source}, target={target}, shape=[2,3]>()\n"


PIPELINES = {
    "1 to 1": (
        ["y = Add(x, z)" + send("y", 0, 1), receive("a", 0, 1) + "y = Sub(a, x)"],
        lambda x, z: [x[0] + z[0], x[0] + z[0] - x[1]],
    ),
    "1 to 2": (
        [
            "y = Add(x, z) n = Neg(x)" + send("y", 0, 1) + send("n", 0, 2),
            receive("a", 0, 1) + "y = Sub(a, x)",
            receive("a", 0, 2) + "y = Mul(a, x)",
        ],
        lambda x, z: [x[0] + z[0], x[0] + z[0] - x[1], -x[0] * x[2]],
    ),
    "2 to 1": (
        [
            "y = Neg(x)" + send("y", 0, 2),
            "y = Abs(x)" + send("y", 1, 2),
            receive("a", 0, 2) + receive("b", 1, 2) + "y = Sub(a, b)",
        ],
        lambda x, z: [-x[0], abs(x[1]), -x[0] - abs(x[1])],
    ),
    "one output to several inputs": (
        [
            "y = Neg(x)" + send("y", 0, 1) + send("z", 0, 1) + send("y", 0, 1),
            receive("a", 0, 1) + receive("b", 0, 1) + receive("c", 0, 1) + "d = Sub(a, b) y = Mul(d, c)",
        ],
        lambda x, z: [-x[0], (x[0] + z[0]) * x[0]],
    ),
}


@pytest.mark.parametrize(("stages", "results"), PIPELINES.values(), ids=PIPELINES)
def test_each_item_reaches_each_stage_once_and_in_order(proven, stages, results):
    def reference(*ranks):
        return [{"y": y} for y in results(*([rank[name] for rank in ranks] for name in "xz"))]

    proof = proven(list(map(of_x_and_z, stages)), reference)
    streamed = npulab.run(proof.models, steps=3)
    assert streamed.summary["violations"] == []
    for rank, stage in enumerate(stages):
        for op in ("Send", "Recv"):
            assert [len(ran(streamed, op=op, rank=rank, step=step)) for step in range(3)] == [stage.count(op)] * 3
