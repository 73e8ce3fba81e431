"""One training step: take a batch, run the model, take the loss, go back, reduce the gradients, and update."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from npulab.compiler.graph import Graph, Node, Origin, Value, Weight, origin
from npulab.compiler.ops.arithmetic import mul, sub
from npulab.compiler.ops.reduction import ReduceMean
from npulab.compiler.ops.storage import Input, Variable, scalar
from npulab.compiler.ops.training import ApplyAdamW, ApplyMomentum, ApplySGD, SoftmaxCrossEntropy, Update
from npulab.compiler.passes.lowering import lower_composites
from npulab.compiler.passes.queue import fed_by_queue
from npulab.compiler.passes.simplify import simplify
from npulab.compiler.training.autodiff import backpropagate
from npulab.compiler.training.buckets import Buckets
from npulab.compiler.training.options import Loss, Optimizer, TrainingOptions
from npulab.compiler.training.parameters import (
    Weights,
    find_weights,
    in_training_mode,
    matches,
    require_matches,
    weights_in_bodies,
)
from npulab.compiler.training.precision import LOSS_NODE, loss_scale
from npulab.simulator.errors import InputError
from npulab.simulator.tensors import TensorType, is_float

TARGET = "target"
LOSS = "loss"


def training_steps(models: Sequence[Graph], options: TrainingOptions) -> dict[Graph, Graph]:
    """From a model for each rank, the step of each distinct one. Its only output is `LOSS`.

    A model with no outputs is an early stage of a pipeline, and takes no loss. The others' are averaged.
    """
    weights = {model: find_weights(model) for model in dict.fromkeys(models)}
    parameters = dict.fromkeys(name for found in weights.values() for name in found.parameters)
    enclosed = dict.fromkeys(name for model in weights for name in weights_in_bodies(model))
    require_matches([*options.frozen, *options.replicas], parameters | enclosed)
    losses = sum(bool(model.outputs) for model in models)
    if not losses:
        raise InputError("there is nothing to train: no rank's model has an output to take the loss of")
    scale = loss_scale(models, options)
    steps = {model: _step(model, found, options, losses, scale) for model, found in weights.items()}
    if not trained_in(steps.values()):
        raise InputError("there is nothing to train: the loss depends on no float weight that is not frozen")
    return steps


def trained_in(steps: Iterable[Graph]) -> list[str]:
    """The names of the parameters that are updated."""
    updates = (node for step in steps for node in step.effects if isinstance(node.op, Update))
    return sorted({node.inputs[0].name for node in updates})


def _step(model: Graph, weights: Weights, options: TrainingOptions, losses: int, scale: float | None) -> Graph:
    forward = fed_by_queue(_with_loss(simplify(lower_composites(in_training_mode(model, weights))), options.loss))
    variables = {node.op.name: node.output for node in forward.nodes if isinstance(node.op, Variable)}
    trained = {variables[name]: name for name in weights.parameters if not matches(name, *options.frozen)}
    # Seeding with the mean's weight lets every reduce be a plain sum.
    seeds = {loss: scalar((scale or 1) / losses, loss) for loss in forward.outputs.values()}
    buckets = Buckets(options, scale)
    behind_loss = weights_in_bodies(replace(forward, effects=()))
    enclosed = {name: node for name, node in behind_loss.items() if not matches(name, *options.frozen)}
    exchanges = backpropagate(
        forward, seeds, trained, lambda weight, grad: buckets.add(trained[weight], grad), enclosed
    )
    updates = [_update(name, variables[name], grad, options) for name, grad in buckets.finish().items()]
    return replace(forward, effects=(*forward.effects, *exchanges, *updates))


def _with_loss(model: Graph, kind: Loss) -> Graph:
    if not model.outputs:
        return model
    name, prediction = next(iter(model.outputs.items()))
    if not is_float(prediction.dtype) or (kind is Loss.CROSS_ENTROPY and not prediction.type.rank):
        raise InputError(
            f"cannot take the {kind} loss of the first output, {name!r} ({prediction.type}); pick one with --outputs"
        )
    if not prediction.type.size:
        raise InputError(f"the first output, {name!r}, is an empty {prediction.type}, which has no loss")
    if any(value.name == TARGET for value in model.inputs):
        raise InputError(
            f"the model has an input named {TARGET!r}, which training needs for the expected output; rename it"
        )
    classes = TensorType(np.dtype(np.int64), prediction.shape[:-1])
    with origin(Origin(TARGET, (TARGET,))):
        target = Input(prediction.type if kind is Loss.MSE else classes)()
    with origin(Origin(LOSS, (LOSS,), (LOSS_NODE,))):
        if kind is Loss.MSE:
            error = sub(prediction, target)
            losses = mul(error, error)
        else:
            losses = SoftmaxCrossEntropy()(prediction, target)
        loss = ReduceMean(keepdims=False)(losses)
    return replace(model, inputs=(*model.inputs, target), outputs={LOSS: loss})


def _update(name: str, weight: Value, grad: Value, options: TrainingOptions) -> Node:
    def state(what: str, type: TensorType) -> Value:
        return Variable(Weight.filled(type, 0), f"optimizer/{name}/{what}")()

    # Narrow floats would lose the small steps that the optimiser's state gathers.
    wide = weight.type.with_dtype(np.promote_types(weight.dtype, np.float32))
    with origin(Origin(f"{name}/update")):
        match options.optimizer:
            case Optimizer.SGD:
                return ApplySGD(options.lr).node(weight, grad)
            case Optimizer.MOMENTUM:
                return ApplyMomentum(options.lr).node(weight, state("velocity", wide), grad)
            case Optimizer.ADAMW:
                # Each parameter counts its own steps, since it may be frozen for some or belong to a later model.
                steps = state("steps", TensorType(np.dtype(np.int32), ()))
                return ApplyAdamW(options.lr).node(weight, state("mean", wide), state("square", wide), steps, grad)
