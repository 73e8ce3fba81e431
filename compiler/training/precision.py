"""What training adds to a precision mode: a loss that stays float32, and a scale that keeps small gradients alive."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from npulab.compiler.graph import Graph
from npulab.compiler.options import BuildOptions, Precision
from npulab.compiler.passes.precision.keeping import applies, node_names, require_nodes
from npulab.compiler.training.options import Loss, TrainingOptions

LOSS_NODE = "loss"
"""The node that the loss and its gradient stand for."""
BUFFERS_NODE = "buffer updates"
"""The node that the arithmetic on a module's buffers also stands for."""
SMALLEST_SCALE, LARGEST_SCALE = 128, 4096
MOST_SCALES = 5


def loss_scales(models: Sequence[Graph], options: TrainingOptions) -> Sequence[float | None]:
    """The scale to try first, and smaller ones for when gradients overflow. None if there is nothing to widen or undo.

    The loss is a mean, so gradients shrink with the number of its terms. A power of two undoes that and rounds nothing.
    All ranks have the same scale, since they pass gradients to each other.
    """
    if options.loss_scale is not None or options.precision is Precision.KEEP:
        return [options.loss_scale]
    if options.precision is Precision.BF16:  # it reaches as far down as float32
        return [1]
    shapes = [next(iter(model.outputs.values())).shape for model in models if model.outputs]
    terms = sum(math.prod(shape if options.loss is Loss.MSE else shape[:-1]) for shape in shapes)
    first = math.floor(math.log2(min(max(terms, SMALLEST_SCALE), LARGEST_SCALE)))
    return [2.0 ** (first - 4 * tries) for tries in range(MOST_SCALES)]


def options_for_each(steps: Collection[Graph], options: BuildOptions) -> dict[Graph, BuildOptions]:
    """A `keep_dtype` pattern need only match on some rank. Each step keeps those it has, its loss and buffers."""
    require_nodes(options.keep_dtype, node_names(steps))
    patterns = (
        options.keep_dtype if options.precision is Precision.KEEP else (*options.keep_dtype, LOSS_NODE, BUFFERS_NODE)
    )
    names = {step: node_names([step]) for step in steps}
    return {
        step: replace(options, keep_dtype=tuple(pattern for pattern in patterns if applies(pattern, names[step])))
        for step in steps
    }
