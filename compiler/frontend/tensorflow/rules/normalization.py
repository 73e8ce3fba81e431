"""Batch and local response normalisation, and contrast."""

from npulab.compiler.frontend.tensorflow.emitting import (
    add,
    cast,
    div,
    emit,
    emit_several,
    mul,
    reshape,
    shape_of,
    size_of,
    sub,
)
from npulab.compiler.frontend.tensorflow.gradients import stopped
from npulab.compiler.frontend.tensorflow.layouts import from_first, is_channels_last, on_image, to_first
from npulab.compiler.frontend.tensorflow.nodes import TensorFlowNode
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import TranslatedTensor


@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    node: TensorFlowNode,
    x: TranslatedTensor,
    scale: TranslatedTensor,
    offset: TranslatedTensor,
    mean: TranslatedTensor,
    variance: TranslatedTensor,
) -> list[TranslatedTensor]:
    rank, is_last = len(node.text("data_format", "NHWC")), is_channels_last(node)
    x.dims = x.dims or (None,) * rank
    image = cast(to_first(x, rank) if is_last else x, scale.dtype)
    used = running = [stopped(mean), stopped(variance)]  # so training leaves the norm on these statistics
    epsilon = node.real("epsilon", 1e-4)
    if node.flag("is_training", True):
        # The running statistics that ONNX asks for are not used in this mode.
        y = emit_several("BatchNormalization", 3, image, scale, offset, scale, scale, epsilon=epsilon, training_mode=1)[
            0
        ]
        axes = [0, *range(2, rank)]
        centre = emit("ReduceMean", image, axes)
        used = [reshape(centre, [-1]), emit("ReduceMean", emit("Pow", sub(image, centre), 2), axes, keepdims=0)]
        count = cast(div(emit("ReduceProd", shape_of(image), keepdims=0), size_of(image, 1)), scale.dtype)
        running = [used[0], mul(used[1], div(count, emit("Max", sub(count, 1), 1)))]
        if (share := node.real("exponential_avg_factor", 1.0)) != 1:
            running = [
                add(mul(old, 1 - share), mul(new, share)) for old, new in zip((mean, variance), running, strict=True)
            ]
    else:
        y = emit("BatchNormalization", image, scale, offset, *used, epsilon=epsilon)
    y = cast(y, x.dtype)
    return [from_first(y) if is_last else y, *map(stopped, (*running, *used))]


@translates("BatchNormWithGlobalNormalization")
def global_norm(
    node: TensorFlowNode,
    x: TranslatedTensor,
    mean: TranslatedTensor,
    variance: TranslatedTensor,
    offset: TranslatedTensor,
    scale: TranslatedTensor,
) -> TranslatedTensor:
    scale = scale if node.flag("scale_after_normalization") else add(mul(scale, 0), 1)
    vectors, epsilon = (scale, offset, stopped(mean), stopped(variance)), node.real("variance_epsilon")
    return on_image(node, x, 4, lambda image: emit("BatchNormalization", image, *vectors, epsilon=epsilon))


@translates("LRN")
def local_response(node: TensorFlowNode, x: TranslatedTensor) -> TranslatedTensor:
    """ONNX divides alpha by the window's size."""
    size = 2 * node.integer("depth_radius", 5) + 1
    numbers = {"alpha": node.real("alpha", 1.0) * size, "beta": node.real("beta", 0.5), "bias": node.real("bias", 1.0)}
    return on_image(node, x, 4, lambda image: emit("LRN", image, size=size, **numbers))


@translates("AdjustContrastv2")
def contrast(node: TensorFlowNode, x: TranslatedTensor, factor: TranslatedTensor) -> TranslatedTensor:
    mean = emit("ReduceMean", x, [-3, -2])
    return add(mul(sub(x, mean), cast(factor, x.dtype)), mean)
