"""Batch and local response normalisation, and contrast."""

from npulab.compiler.frontend.tensorflow.gradients import stopped
from npulab.compiler.frontend.tensorflow.layouts import from_nchw, is_channels_last, on_image, to_nchw
from npulab.compiler.frontend.tensorflow.nodes import NodeDef
from npulab.compiler.frontend.tensorflow.registry import translates
from npulab.compiler.frontend.tensorflow.tensors import Tensor, emit, emit_several, shape_of


@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(node: NodeDef, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> list[Tensor]:
    rank, is_last = len(node.text("data_format", "NHWC")), is_channels_last(node)
    x.dims = x.dims or (None,) * rank
    image = (to_nchw(x, rank) if is_last else x).cast(scale.dtype)
    used = running = [stopped(mean), stopped(variance)]  # so training leaves the norm on these statistics
    epsilon = node.real("epsilon", 1e-4)
    if node.flag("is_training", True):
        # The running statistics that ONNX asks for are not used in this mode.
        operands = image, scale, offset, scale, scale
        y, *_ = emit_several("BatchNormalization", 3, *operands, epsilon=epsilon, training_mode=1)
        axes = [0, *range(2, rank)]
        centre = emit("ReduceMean", image, axes)
        used = [centre.reshape([-1]), emit("ReduceMean", emit("Pow", image - centre, 2), axes, keepdims=0)]
        count = (emit("ReduceProd", shape_of(image), keepdims=0) / image.size(1)).cast(scale.dtype)
        running = [used[0], used[1] * (count / emit("Max", count - 1, 1))]
        if (share := node.real("exponential_avg_factor", 1.0)) != 1:
            running = [old * (1 - share) + new * share for old, new in zip((mean, variance), running, strict=True)]
    else:
        y = emit("BatchNormalization", image, scale, offset, *used, epsilon=epsilon)
    y = y.cast(x.dtype)
    return [from_nchw(y) if is_last else y, *map(stopped, (*running, *used))]


@translates("BatchNormWithGlobalNormalization")
def global_norm(node: NodeDef, x: Tensor, mean: Tensor, variance: Tensor, offset: Tensor, scale: Tensor) -> Tensor:
    scale = scale if node.flag("scale_after_normalization") else scale * 0 + 1
    vectors, epsilon = (scale, offset, stopped(mean), stopped(variance)), node.real("variance_epsilon")
    return on_image(node, x, 4, lambda image: emit("BatchNormalization", image, *vectors, epsilon=epsilon))


@translates("LRN")
def local_response(node: NodeDef, x: Tensor) -> Tensor:
    """Translate an LRN. ONNX divides alpha by the window's size, and TensorFlow does not."""
    size = 2 * node.integer("depth_radius", 5) + 1
    numbers = {"alpha": node.real("alpha", 1.0) * size, "beta": node.real("beta", 0.5), "bias": node.real("bias", 1.0)}
    return on_image(node, x, 4, lambda image: emit("LRN", image, size=size, **numbers))


@translates("AdjustContrastv2")
def contrast(node: NodeDef, x: Tensor, factor: Tensor) -> Tensor:
    mean = emit("ReduceMean", x, [-3, -2])
    return (x - mean) * factor.cast(x.dtype) + mean
