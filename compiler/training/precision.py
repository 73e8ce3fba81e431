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
SMALLEST_SCALE, LARGEST_SCALE = 128, 4096


def loss_scale(models: Sequence[Graph], options: TrainingOptions) -> float | None:
    """One scale for all ranks, since they pass gradients to each other. None if there is nothing to widen or undo.

    The loss is a mean, so gradients shrink with the number of its terms. A power of two undoes that and rounds nothing.
    """
    if options.loss_scale is not None or options.precision is Precision.KEEP:
        return options.loss_scale
    if options.precision is Precision.BF16:  # it reaches as far down as float32
        return 1
    shapes = [next(iter(model.outputs.values())).shape for model in models if model.outputs]
    terms = sum(math.prod(shape if options.loss is Loss.MSE else shape[:-1]) for shape in shapes)
    return float(2 ** math.floor(math.log2(min(max(terms, SMALLEST_SCALE), LARGEST_SCALE))))


def options_for_each(steps: Collection[Graph], options: BuildOptions) -> dict[Graph, BuildOptions]:
    """A `keep_dtype` pattern need only match on some rank. Each step keeps those that it has, and its loss."""
    require_nodes(options.keep_dtype, node_names(steps))
    patterns = options.keep_dtype if options.precision is Precision.KEEP else (*options.keep_dtype, LOSS_NODE)
    names = {step: node_names([step]) for step in steps}
    return {
        step: replace(options, keep_dtype=tuple(pattern for pattern in patterns if applies(pattern, names[step])))
        for step in steps
    }
