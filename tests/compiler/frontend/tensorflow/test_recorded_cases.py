"""The graphs in ../shared/tensorflow, against the outputs that TensorFlow gave for them."""

import json

import numpy as np
import pytest

import npulab
from tests.support.transposes import transposed_activations

CASES = """
activations avg_pool_same batch_matmul_broadcast batch_norm_unfused concat_channels cond_v1 cond_v2_functional
control_dependencies conv_3d conv_atrous_space_to_batch conv_dilated conv_explicit_padding conv_flatten_dense conv_same
conv_valid_bias_relu deconv_same_stride2 depthwise_conv eltwise_broadcast espcn_x2 fsrcnn_x2 fused_batch_norm_training
fused_batch_norm_v3 gather_embedding inception_block layer_norm lstm_unrolled matmul_bias max_pool_same_odd pad_constant
pad_reflect reduce_mean_spatial reshape_from_shape residual_block resize_bilinear_half_pixel resize_nearest
self_attention slice_tile softmax_argmax split_three_outputs strided_slice_masks switch_merge_true tf2onnx_gru
tf2onnx_lstm while_v1
""".split()  # noqa: SIM905


@pytest.fixture
def recorded(shared):
    folder = shared("tensorflow")
    cases = json.loads((folder / "cases.json").read_text())
    assert sorted(cases) == CASES

    def read(name):
        arrays = (
            {key: np.load(folder / file) for key, file in cases[name][side].items()} for side in ("inputs", "outputs")
        )
        return folder / cases[name]["graph"], *arrays

    return read


@pytest.mark.parametrize("static_ops", [4, -1], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_a_recorded_case_gives_tensorflows_outputs_with_no_fallback(recorded, name, static_ops):
    graph, inputs, expected = recorded(name)
    run = npulab.run(graph, inputs, outputs=list(expected), fallback=False, static_ops=static_ops)
    assert run.summary["violations"] == []
    assert ("shapes" in run.summary) == (static_ops < 0)
    for output, values in expected.items():
        np.testing.assert_allclose(run.outputs[output], values, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_outputs_default_to_the_nodes_that_nothing_reads(recorded, name):
    graph, inputs, expected = recorded(name)
    model = npulab.compile(graph, input_shapes={key: values.shape for key, values in inputs.items()})
    assert {port.name for port in model.outputs} >= {key.removesuffix(":0") for key in expected}


@pytest.mark.parametrize(
    "name", ["residual_block", "inception_block", "conv_flatten_dense", "conv_atrous_space_to_batch"]
)
def test_channels_last_costs_transposes_only_at_the_edges(recorded, name):
    graph, inputs, expected = recorded(name)
    images = [values for values in (*inputs.values(), *expected.values()) if values.ndim == 4]
    assert len(transposed_activations(graph, inputs)) == len(images)
