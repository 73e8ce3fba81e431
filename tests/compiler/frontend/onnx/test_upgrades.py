"""Old nodes mean the same after their upgrade, whether a kernel of ours or the fallback runs them."""

import numpy as np
import pytest

import npulab
from npulab.compiler.frontend.onnx.upgrades import UPGRADES
from tests.support.nodes import OLDEST_OPSET, Case, at_each_version, integers, opsets_of
from tests.support.onnx_models import floats, onnx_model

X, IMAGE = floats(2, 3, 4), floats(1, 4, 5, 6)
NO_FLOATS = np.float32([])
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
ENLARGE, SHRINK = [1, 1, 2.0, 1.5], [1, 1, 0.6, 0.7]
AS_TENSORFLOW = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
BATCH_NORM = [IMAGE, floats(4), floats(4, seed=1), floats(4, seed=2), np.abs(floats(4, seed=3))]
REGIONS = [IMAGE, np.float32([[0.5, 1, 4, 3.5], [1, 1, 1.2, 1.3]]), np.int64([0, 0])]

CASES = [
    *(Case(op, np.abs(X), axes=[0, 2], keepdims=0, before=18) for op in REDUCTIONS.split()),
    *(Case(op, np.abs(X), before=18) for op in REDUCTIONS.split()),
    *(Case(op, floats(2, 1), axes=[1], before=13) for op in ("Squeeze", "Unsqueeze", "ReduceSum")),
    Case("Slice", X, starts=[1], ends=[-1], axes=[2], before=10),
    Case("TopK", X, k=2, axis=1, outputs=2, before=10),
    Case("Clip", X, max=0.5, before=11),
    Case("Pad", X, pads=[0, 0, 1, 0, 2, 0], value=-1.0, before=11),
    Case("Scatter", X, np.int64([[[2, 0, 1]], [[1, 1, 0]]]), floats(2, 1, 3), axis=1, before=11),
    *(Case("Upsample", IMAGE, ENLARGE, mode=mode, before=10) for mode in ("nearest", "linear")),
    *(Case("Resize", IMAGE, by, mode=mode, before=11) for mode in ("nearest", "linear") for by in (ENLARGE, SHRINK)),
    Case("Resize", IMAGE, NO_FLOATS, ENLARGE, mode="cubic", since=11, before=13),
    Case("Resize", IMAGE, NO_FLOATS, NO_FLOATS, [1, 4, 3, 9], since=11, before=13),
    Case("Resize", IMAGE, NO_FLOATS, ENLARGE, **AS_TENSORFLOW, since=11, before=13),
    Case("OneHot", np.int64([0, 2, 7]), [3], [-1.0, 5.0], before=11),
    Case("Dropout", X, ratio=0.2, before=12),
    Case("Split", X, axis=1, split=[2, 1], outputs=2, before=13),
    Case("Split", X, axis=1, outputs=3, before=18),
    *(Case(op, X, **axis) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ({}, {"axis": 0}, {"axis": 2})),
    Case("BatchNormalization", *BATCH_NORM, before=14),
    Case("RoiAlign", *REGIONS, output_height=2, output_width=2, sampling_ratio=2, before=16),
    Case("DFT", floats(1, 4, 6, 1), before=20),
    Case("DFT", floats(1, 4, 6, 2), axis=2, inverse=1, before=20),
    Case("GridSample", IMAGE, floats(1, 3, 3, 2), before=20),
    *(Case("GridSample", IMAGE, floats(1, 3, 3, 2), mode=mode, before=20) for mode in ("nearest", "bicubic")),
    Case("GroupNormalization", IMAGE, floats(2), floats(2, seed=1), num_groups=2, before=21),
    Case("QuantizeLinear", np.float16([6.848]), np.array(0.37, np.float16), np.int8([0]), since=19, before=23),
    Case("Attention", IMAGE, IMAGE, IMAGE, floats(5, 5), before=24),
    *(Case("HammingWindow", 8, periodic=periodic) for periodic in (0, 1)),
]


@at_each_version(CASES)
def test_an_old_node_gives_what_onnx_runtime_gives(case, opset):
    case.assert_matches_onnx_runtime(opset)


def test_every_upgrade_has_a_case_for_each_op_that_it_changes():
    def is_tested(op_type, changed_at):
        last_old = max(opset for opset in opsets_of(op_type) if opset < changed_at)
        return any(case.op_type == op_type and last_old in case.opsets for case in CASES)

    rules = [(op_type, opset) for op_type, changes in UPGRADES.items() for opset, _ in changes if opset > OLDEST_OPSET]
    assert [rule for rule in rules if not is_tested(*rule)] == []


@pytest.mark.parametrize(
    "case",
    [
        Case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
        Case("BatchNormalization", *BATCH_NORM, spatial=1),
        Case("Gemm", floats(2, 3), floats(3, 4), floats(4)),
        Case("MaxPool", IMAGE, kernel_shape=[2, 2]),
    ],
    ids=str,
)
def test_a_node_of_opset_7_gives_what_onnx_runtime_gives(case):
    case.assert_matches_onnx_runtime(7, fallback=False)


def test_an_older_model_runs_if_its_ops_did_not_change_until_opset_7():
    assert Case("Not", np.array([True, False])).run(1).outputs["y0"].tolist() == [False, True]


def test_negative_indices_of_one_hot_wrap_only_from_opset_11():
    case = Case("OneHot", np.int64([-1, 1]), [3], [0.0, 1.0])
    assert case.run(9).outputs["y0"].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert case.run(11).outputs["y0"].tolist() == [[0, 0, 1], [0, 1, 0]]


def test_an_old_one_hot_may_be_deeper_than_its_indices_can_count():
    assert not Case("OneHot", np.int8([-1]), [200], [0.0, 1.0]).run(9).outputs["y0"].any()


def test_an_attention_mask_of_one_column_stands_for_every_key_until_opset_24():
    queries, values = np.zeros((1, 1, 1, 1), np.float32), np.float32([[[[1], [3]]]])
    case = Case("Attention", queries, values, values, np.array([[True]]))
    assert case.run(23).outputs["y0"].item() == 2
    assert case.run(24).outputs["y0"].item() == 1


def test_an_old_split_counts_the_parts_that_have_no_name():
    model = onnx_model('g(float[3] x) => (float[1] y) { "", y, "" = Split(x) }', opset=13)
    assert npulab.run(model, {"x": np.float32([1, 2, 3])}).outputs["y"].tolist() == [2]


def test_an_old_batch_norm_with_several_outputs_uses_the_statistics_of_the_batch():
    model = Case("BatchNormalization", np.float32([[1], [3]]), [2.0], [10.0], [0.0], [1.0], epsilon=0.0, outputs=5)
    outputs = model.run(9, outputs=["y0", "y1"]).outputs
    assert outputs["y0"].tolist() == [[8], [12]]
    assert outputs["y1"] == pytest.approx([0.2])


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        (Case("Resize", IMAGE, [1, 1, 2, 0.5], before=11), "export at a newer opset"),
        (Case("BatchNormalization", *BATCH_NORM, outputs=5, before=14), "export at opset 14 or newer"),
        (Case("Softmax", integers(), before=13), "axis 1 is out of range"),
    ],
    ids=str,
)
def test_a_node_with_no_modern_equal_is_refused(case, advice):
    with pytest.raises(npulab.InputError, match=f"node 'it' .*{advice}"):
        case.run()
