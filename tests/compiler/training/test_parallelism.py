import numpy as np
import pytest

import npulab
from tests.support.onnx_models import floats, onnx_model
from tests.support.training import (
    assert_same_weights,
    batch_of,
    descend,
    forward,
    mark_times,
    mlp_weights,
    rows_of,
)

POLICIES = ["auto", "engine", "single"]


def pipeline(stages, ranks, rows, tied=False):
    """A layer on each of `ranks`. If `tied`, the last uses the first one's weights."""
    models, weights = [], mlp_weights(stages)
    for stage, rank in enumerate(ranks):
        first, last = stage == 0, stage == stages - 1
        n = 0 if tied and last else stage
        take = "" if first else f"x = npulab.Recv<source={ranks[stage - 1]}, target={rank}, shape=[{rows}, 8]>()"
        give = "" if last else f"[send] = npulab.Send<source={rank}, target={ranks[stage + 1]}>(y)"
        ports = f"({f'float[{rows}, 8] x' * first}) => ({f'float[{rows}, 8] y' * last})"
        text = f"stage {ports} {{ {take} [layer] p = MatMul(x, w{n})  s = Add(p, b{n})  y = Tanh(s) {give} }}"
        models.append(onnx_model(text, **{name: weights[name] for name in (f"w{n}", f"b{n}")}))
    return models


def tensor_parallel(part, group):
    """The first layer is cut by columns and the second by rows; `b1` is whole on both ranks."""
    weights, cut = mlp_weights(), slice(4 * part, 4 * part + 4)
    text = f"""half (float[N, 8] x) => (float[N, 8] y) {{
        p = MatMul(x, w0)  s = Add(p, b0)  h = Tanh(s)  partial = MatMul(h, w1)
        whole = npulab.AllReduce<groups={list(group)}>(partial)
        t = Add(whole, b1)  y = Tanh(t)
    }}"""
    return onnx_model(text, **half_of(weights, cut))


def half_of(weights, cut):
    return weights | {"w0": weights["w0"][:, cut], "b0": weights["b0"][cut], "w1": weights["w1"][cut]}


def trained(models, **options):
    """The run, and each rank's weights."""
    runtime = npulab.Runtime(ranks=len(models))
    run = npulab.train(models, batch_of(), lr=0.5, steps=3, runtime=runtime, **options)
    assert run.summary["violations"] == []
    held = map(runtime.variables, range(len(models)))
    return run, [{name: variables[name] for name in variables if name[0] in "wb"} for variables in held]


def test_a_pipeline_gives_the_output_of_the_whole_model():
    run = npulab.run(pipeline(3, range(3), 8), {"x": batch_of()["x"]})
    np.testing.assert_allclose(run.rank_outputs[2]["y"], forward(mlp_weights(3), batch_of()["x"])[-1], atol=1e-6)


@pytest.mark.parametrize("streams", POLICIES)
def test_a_pipeline_trains_like_the_whole_model(streams):
    run, held = trained(pipeline(3, range(3), 8), streams=streams, jitter=2)
    weights, losses = descend(mlp_weights(3), batch_of(), 0.5, 3)
    assert_same_weights(held[0] | held[1] | held[2], weights)
    assert run.summary["loss"] == pytest.approx(losses, rel=1e-6)


def test_each_stage_starts_its_forward_pass_with_its_first_layer():
    run, _ = trained(pipeline(3, range(3), 8))
    for rank in range(3):
        assert mark_times(run, rank)[2] == rows_of(run, rank, name="layer")[0]["start_ns"]


def test_a_stage_may_have_nothing_to_train():
    loader = npulab.parse_graph("ids = Input(type=i64[1])\nSend(ids, source=0, target=1)")
    lookup = npulab.parse_graph("""
        ids = Recv(source=0, target=1, shape=(1,), dtype=i64)
        table = Constant(weight=f32[3](1), name="table")
        y = Gather(table, ids)
        return y
    """)
    runtime = npulab.Runtime(ranks=2)
    npulab.train([loader, lookup], {"ids": [2], "target": [0.0]}, lr=1, runtime=runtime)
    assert runtime.variables(1)["table"].tolist() == [1, 1, -1]


def test_two_pipelines_share_the_batch():
    models = [*pipeline(2, [0, 1], 4), *pipeline(2, [2, 3], 4)]
    run, held = trained(models, data_parallel=[[0, 2], [1, 3]], bucket_mb=0)
    weights, losses = descend(mlp_weights(), batch_of(), 0.5, 3)
    assert_same_weights(held[0] | held[1], weights)
    assert_same_weights(held[2] | held[3], weights)
    assert run.summary["loss"] == pytest.approx(losses, rel=1e-6)


@pytest.mark.parametrize("bucket_mb", [0, 25])
def test_weights_tied_between_two_stages_get_the_sum_of_their_gradients(bucket_mb):
    _, held = trained(pipeline(2, [0, 1], 8, tied=True), replicas={"?0": [[0, 1]]}, bucket_mb=bucket_mb)
    tied = mlp_weights(1)
    for _ in range(3):
        apart, _ = descend(tied | {"w1": tied["w0"], "b1": tied["b0"]}, batch_of(), 0.5)
        tied = {f"{kind}0": apart[f"{kind}0"] + apart[f"{kind}1"] - tied[f"{kind}0"] for kind in "wb"}
    for weights in held:
        assert_same_weights(weights, tied)


def test_tensor_parallel_ranks_each_give_the_output_of_the_whole_model():
    run = npulab.run([tensor_parallel(part, (0, 1)) for part in (0, 1)], {"x": batch_of()["x"]})
    for outputs in run.rank_outputs:
        np.testing.assert_allclose(outputs["y"], forward(mlp_weights(), batch_of()["x"])[-1], atol=1e-6)


@pytest.mark.parametrize("streams", POLICIES)
@pytest.mark.parametrize(
    ("groups", "data_parallel"), [([(0, 1)], None), ([(0, 1), (2, 3)], [[0, 2], [1, 3]])], ids=["alone", "with data"]
)
def test_tensor_parallel_ranks_train_like_the_whole_model(groups, data_parallel, streams):
    models = [tensor_parallel(part, group) for group in groups for part in (0, 1)]
    everyone = [range(len(models))]
    run, held = trained(models, data_parallel=data_parallel, replicas={"b1": everyone}, streams=streams, bucket_mb=0)
    weights, losses = descend(mlp_weights(), batch_of(), 0.5, 3)
    for rank, own in enumerate(held):
        assert_same_weights(own, half_of(weights, slice(4 * (rank % 2), 4 * (rank % 2) + 4)))
    assert run.summary["loss"] == pytest.approx(losses, rel=1e-6)


def test_replicas_are_matched_by_name_whatever_order_each_graph_uses_them_in():
    weights = {"wa": floats(8), "wb": floats(8, seed=1)}
    texts = ("p = Mul(x, wa)  y = Add(p, wb)", "p = Add(x, wb)  y = Mul(p, wa)")
    models = [onnx_model(f"g (float[8, 8] x) => (float[8, 8] y) {{ {text} }}", **weights) for text in texts]
    _, held = trained(models, replicas={"w?": [[0, 1]]})
    assert_same_weights(held[0], held[1], atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_parallel": [[0], [1]]}, "leave out rank 2"),
        ({"data_parallel": [[0, 1], [2]]}, "of one size"),
        ({"data_parallel": [[0, 1, 1]]}, "share no rank"),
        ({"data_parallel": [0, 1, 2]}, "groups are lists of ranks"),
        ({"replicas": {"w0": [[0, 3]]}}, "names rank 3, but there are 3"),
        ({"replicas": {"v": [[0, 1]]}}, "no parameter matches 'v'"),
        ({"ranks": 2}, "2 ranks need one model, or one each; got 3"),
    ],
)
def test_groups_that_do_not_fit_the_ranks_are_refused(options, message):
    with pytest.raises(npulab.InputError, match=message):
        npulab.train(pipeline(3, range(3), 8), batch_of(), **options)


def test_a_pipeline_with_no_output_has_nothing_to_train():
    first = pipeline(2, [0, 1], 8)[0]
    with pytest.raises(npulab.InputError, match="no rank's model has an output"):
        npulab.train([first, first])
