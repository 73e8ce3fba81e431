"""One training step: take a batch, run the model, take the loss, go back, reduce the gradients, and update."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from npulab.compiler.graph import Graph, Node, Origin, Value, Weight, origin
from npulab.compiler.graph.scopes import parameter_scope
from npulab.compiler.ops.arithmetic import mul, scaled, sub
from npulab.compiler.ops.reduction import ReduceMean
from npulab.compiler.ops.storage import Input, OptimizerState, Variable, scalar
from npulab.compiler.ops.training import ApplyAdamW, ApplyMomentum, ApplySGD, Assign, SoftmaxCrossEntropy, Update
from npulab.compiler.passes.lowering import lower_composites
from npulab.compiler.passes.queue import fed_by_queue
from npulab.compiler.passes.rewrite import ancestors
from npulab.compiler.passes.simplify import simplify
from npulab.compiler.training.autodiff import backpropagate
from npulab.compiler.training.buckets import reduce_gradients
from npulab.compiler.training.buffers import kept_wide, with_broadcast_buffers
from npulab.compiler.training.options import Loss, Optimizer, TrainingOptions
from npulab.compiler.training.parameters import matches, require_matches, weights_in_bodies
from npulab.compiler.training.precision import LOSS_NODE
from npulab.compiler.training.trainable import OutputGradient, Trainable
from npulab.simulator.errors import InputError
from npulab.simulator.program.scope import Phase
from npulab.simulator.program.tensors import TensorType, is_float

TARGET = "target"
LOSS = "loss"


def training_steps(models: Sequence[Trainable], options: TrainingOptions) -> dict[Trainable, Graph]:
    """From a model for each rank, the step of each distinct one. Its only output is `LOSS`.

    A model with no outputs is an early stage of a pipeline, and takes no loss. The others' are averaged.
    """
    distinct = dict.fromkeys(models)
    names = dict.fromkeys(name for model in distinct for name in model.freezable)
    require_matches([*options.frozen, *options.replicas], names)
    losses = sum(bool(model.graph.outputs) for model in models)
    if not losses:
        raise InputError("there is nothing to train: no rank's model has an output to take the loss of")
    # A loss's share of the mean seeds its backward pass, so that every reduce is a plain sum. A model's own backward
    # pass need not be linear, so there the share is taken last, as under DistributedDataParallel.
    scale, is_last = options.loss_scale or 1, any(model.has_backward for model in distinct)
    seed, share = (scale, 1 / losses) if is_last else (scale / losses, 1)
    steps = {model: _step(model, options, seed, share) for model in distinct}
    if not trained_in(steps.values()):
        raise InputError("there is nothing to train: the loss depends on no float weight that is not frozen")
    return steps


def trained_in(steps: Iterable[Graph]) -> list[str]:
    """The names of the parameters that are updated."""
    updates = (node for step in steps for node in step.effects if isinstance(node.op, Update))
    return sorted({node.inputs[0].name for node in updates})


def _step(model: Trainable, options: TrainingOptions, seed: float, share: float) -> Graph:
    graph = simplify(lower_composites(model.graph))
    if model.has_backward:
        graph = with_broadcast_buffers(kept_wide(graph), options.data_parallel)
    graph = fed_by_queue(_with_loss(graph, options))
    forward = replace(graph, outputs=dict(zip([LOSS], graph.outputs.values(), strict=False)))
    if model.has_backward:
        backward, gradients = forward, _take_over_backward(graph, forward, model.trained, seed)
    else:
        backward, gradients = _derive_backward(forward, model.trained, seed, options.frozen)
    step, gradients = reduce_gradients(backward, gradients, options)
    variables = _latest_values(step)
    updates = [_update(name, variables[name], grad, options, share) for name, grad in gradients.items()]
    return replace(step, effects=(*step.effects, *updates))


def _latest_values(step: Graph) -> dict[str, Value]:
    """Each variable, as the forward pass leaves it."""
    names = {node.output: node.op.name for node in step.nodes if isinstance(node.op, Variable)}
    for node in step.nodes:
        if isinstance(node.op, Assign) and node.inputs[0] in names:
            names[node.output] = names[node.inputs[0]]
    return {name: value for value, name in names.items()}


def _derive_backward(
    forward: Graph, trained: Sequence[str], seed: float, frozen: Sequence[str]
) -> tuple[Graph, dict[str, Value]]:
    """The graph with the exchanges of its backward pass, and the gradient of each parameter that has one."""
    variables = {node.op.name: node.output for node in forward.nodes if isinstance(node.op, Variable)}
    names = {variables[name]: name for name in trained}
    seeds = {loss: scalar(seed, loss) for loss in forward.outputs.values()}
    behind_loss = weights_in_bodies(replace(forward, effects=()))
    enclosed = {name: node for name, node in behind_loss.items() if not matches(name, *frozen)}
    gradients, exchanges = backpropagate(forward.nodes, seeds, names, enclosed)
    by_name = {names[weight]: grad for weight, grad in gradients.items()}
    return replace(forward, effects=(*forward.effects, *exchanges)), by_name


def _take_over_backward(joint: Graph, forward: Graph, trained: Sequence[str], seed: float) -> dict[str, Value]:
    """Make the joint graph's backward nodes again, on the gradient that the loss gives its output."""
    loss, prediction, *gradients = joint.outputs.values()
    of_loss = ancestors([loss], lambda value: value is prediction)
    output_gradient = backpropagate(of_loss, {loss: scalar(seed, loss)}, [prediction]).gradients[prediction]
    values: dict[Value, Value] = {}
    for node in joint.nodes:
        if isinstance(node.op, OutputGradient):
            values[node.output] = output_gradient
        elif node.output not in forward.readers:
            inputs = [values.get(value, value) for value in node.inputs]
            copy = node.with_inputs(inputs, node.after, node.origin.in_phase(Phase.BACKWARD))
            values.update(zip(node.outputs, copy.outputs, strict=True))
    ready = sorted(zip(trained, gradients, strict=True), key=lambda pair: (pair[1].node.serial, pair[1].index))
    return {name: values.get(gradient, gradient) for name, gradient in ready}


def _with_loss(model: Graph, options: TrainingOptions) -> Graph:
    """The loss of the first output comes before the other outputs."""
    if not model.outputs:
        return model
    (name, prediction), kind = next(iter(model.outputs.items())), options.loss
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
    with origin(Origin(TARGET, (TARGET,))):
        target = Input(target_type(prediction.type, kind))()
    with origin(Origin(LOSS, (LOSS,), (LOSS_NODE,))):
        if kind is Loss.MSE:
            error = sub(prediction, target)
            losses = mul(error, error)
        else:
            losses = SoftmaxCrossEntropy()(prediction, target)
        loss = scaled(ReduceMean(keepdims=False)(losses), 1 / options.counted_share)
    outputs = {str(position): value for position, value in enumerate((loss, *model.outputs.values()))}
    return replace(model, inputs=(*model.inputs, target), outputs=outputs)


def target_type(prediction: TensorType, loss: Loss) -> TensorType:
    return prediction if loss is Loss.MSE else TensorType(np.dtype(np.int64), prediction.shape[:-1])


def _update(name: str, weight: Value, grad: Value, options: TrainingOptions, share: float) -> Node:
    def state(what: str, type: TensorType) -> Value:
        return OptimizerState(Weight.filled(type, 0), f"optimizer/{name}/{what}")()

    # Narrow floats would lose the small steps that the optimiser's state gathers.
    wide = weight.type.with_dtype(np.promote_types(weight.dtype, np.float32))
    with origin(Origin(f"{name}/update", scope=parameter_scope(name).in_phase(Phase.OPTIMIZER))):
        match options.optimizer:
            case Optimizer.SGD:
                return ApplySGD(options.lr, share=share).node(weight, grad)
            case Optimizer.MOMENTUM:
                return ApplyMomentum(options.lr, share=share).node(weight, state("velocity", wide), grad)
            case Optimizer.ADAMW:
                # Each parameter counts its own steps, since it may be frozen for some or belong to a later model.
                steps = state("steps", TensorType(np.dtype(np.int32), ()))
                return ApplyAdamW(options.lr, share=share).node(
                    weight, state("mean", wide), state("square", wide), steps, grad
                )
