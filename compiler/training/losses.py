"""The loss of a model's first output, which is at least float32 whatever that output's dtype."""

from dataclasses import replace

import numpy as np

from npulab.compiler.graph import Graph, Origin, Value, origin
from npulab.compiler.ops.arithmetic import div, mul, sub
from npulab.compiler.ops.cross_entropy import IGNORED_CLASS, SoftmaxCrossEntropy
from npulab.compiler.ops.logic import Cast, Equal, Not, cast_if_needed
from npulab.compiler.ops.movement import Slice
from npulab.compiler.ops.reduction import ReduceMean, ReduceSum
from npulab.compiler.ops.shapes import widened
from npulab.compiler.ops.storage import Source, named_input, scalar
from npulab.compiler.ops.views import reshape
from npulab.compiler.passes.rewrite import ancestors
from npulab.compiler.training.options import Loss
from npulab.compiler.training.precision import LOSS_NODE, standing_for
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import TensorType, is_float

TARGET = "target"
LOSS = "loss"
_ORIGIN = Origin(LOSS, (LOSS,), (LOSS_NODE,))
_TOTAL = ReduceSum(keepdims=False)


def with_loss(model: Graph, kind: Loss) -> Graph:
    """`model`, with the loss of its first output ahead of its outputs. One with no output takes no loss."""
    if not model.outputs:
        return model
    _require_loss(model, kind)
    prediction, inputs = _first(model), model.inputs
    if kind is Loss.OUTPUT:
        # The model's last sum, and all that follows it, must not be narrowed.
        scalars = ancestors([prediction], stop=lambda value: value.type.size != 1 or isinstance(value.op, Source))
        model = standing_for(LOSS_NODE, set(scalars), model)
        with origin(_ORIGIN):
            loss, inputs = Cast(widened(prediction.type).dtype)(reshape(_first(model), ())), model.inputs
    else:
        classes = TensorType(np.dtype(np.int64), prediction.shape[:-1])
        target = named_input(TARGET, prediction.type if kind is Loss.MSE else classes)
        with origin(_ORIGIN):
            loss, inputs = (_mse if kind is Loss.MSE else _cross_entropy)(prediction, target), (*inputs, target)
    outputs = {str(position): value for position, value in enumerate((loss, *model.outputs.values()))}
    return replace(model, inputs=inputs, outputs=outputs)


def _first(model: Graph) -> Value:
    return next(iter(model.outputs.values()))


def _mse(prediction: Value, target: Value) -> Value:
    error = sub(*(cast_if_needed(each, widened(each.type).dtype) for each in (prediction, target)))
    return ReduceMean(keepdims=False)(mul(error, error))


def _cross_entropy(logits: Value, target: Value) -> Value:
    match logits:
        case Value(Slice((0,), (classes,), (-1,), ()), [padded]) if classes == logits.shape[-1]:
            losses = SoftmaxCrossEntropy(classes=classes)(padded, target)  # so that the logits can stay in shards
        case _:
            losses = SoftmaxCrossEntropy()(logits, target)
    counted = Cast(losses.dtype)(Not()(Equal()(target, scalar(IGNORED_CLASS, target))))
    return div(_TOTAL(losses), _TOTAL(counted))


def _require_loss(model: Graph, kind: Loss) -> None:
    name, type = next(iter(model.outputs)), _first(model).type
    if kind is Loss.OUTPUT:
        if not is_float(type.dtype) or type.size != 1:
            raise InputError(
                f"--loss output takes the first output for the loss, but {name!r} is {type} and not one float; "
                "pick another with --outputs, or give the model its labels"
            )
    elif not is_float(type.dtype) or (kind is Loss.CROSS_ENTROPY and not type.rank):
        raise InputError(f"cannot take the {kind} loss of the first output, {name!r} ({type}); pick one with --outputs")
    elif not type.size:
        raise InputError(f"the first output, {name!r}, is an empty {type}, which has no loss")
    elif any(value.name == TARGET for value in model.inputs):
        raise InputError(
            f"the model has an input named {TARGET!r}, which training needs for the expected output; rename it, or use "
            "--loss output if the model computes its own loss"
        )
