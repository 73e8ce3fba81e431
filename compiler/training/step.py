"""One training step: take a batch, run the model, take the loss, go back, reduce the gradients, and update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npulab.compiler.graph import Graph, Node, Origin, Value, Weight, origin
from npulab.compiler.ops.arithmetic import mul, sub
from npulab.compiler.ops.reduction import ReduceMean
from npulab.compiler.ops.storage import GetNext, Input, Variable, scalar
from npulab.compiler.ops.training import ApplyAdamW, ApplyMomentum, ApplySGD, Increment, SoftmaxCrossEntropy
from npulab.compiler.passes.rewrite import rebuild
from npulab.compiler.passes.simplify import simplify
from npulab.compiler.training.autodiff import backpropagate
from npulab.compiler.training.buckets import Buckets
from npulab.compiler.training.options import Loss, Optimizer, TrainingOptions
from npulab.compiler.training.parameters import Weights, in_training_mode, matching
from npulab.simulator.errors import InputError
from npulab.simulator.tasks import Group
from npulab.simulator.tensors import TensorType, is_float

TARGET = "target"
LOSS = "loss"


def training_step(model: Graph, weights: Weights, options: TrainingOptions) -> Graph:
    """The step's only output is `LOSS`. A model with no outputs is an early stage of a pipeline, and takes none."""
    forward = _fed_by_queue(_with_loss(simplify(in_training_mode(model, weights)), options.loss))
    frozen = {name for pattern in options.frozen for name in matching(pattern, weights.parameters)}
    trained = set(weights.parameters) - frozen
    parameters = {node.output for node in forward.nodes if isinstance(node.op, Variable) and node.op.name in trained}
    buckets = Buckets(options.bucket_bytes, lambda parameter: _holders(parameter, options))
    # Seeding with the mean's weight lets every reduce be a plain sum.
    seeds = {loss: scalar(1 / options.losses, loss) for loss in forward.outputs.values()}
    exchanges = backpropagate(forward, seeds, parameters, buckets.add)
    updates = _updates(buckets.finish(), options)
    if not updates and not exchanges:
        raise InputError("there is nothing to train: the loss depends on no float weight that is not frozen")
    return replace(forward, effects=(*forward.effects, *exchanges, *updates))


def _with_loss(model: Graph, kind: Loss) -> Graph:
    if not model.outputs:
        return model
    name, prediction = next(iter(model.outputs.items()))
    if not is_float(prediction.dtype) or (kind is Loss.CROSS_ENTROPY and not prediction.type.rank):
        raise InputError(
            f"cannot take the {kind} loss of the first output, {name!r} ({prediction.type}); pick one with --outputs"
        )
    if any(value.name == TARGET for value in model.inputs):
        raise InputError(
            f"the model has an input named {TARGET!r}, which training needs for the expected output; rename it"
        )
    classes = TensorType(np.dtype(np.int64), prediction.shape[:-1])
    with origin(Origin(TARGET, (TARGET,))):
        target = Input(prediction.type if kind is Loss.MSE else classes)()
    with origin(Origin(LOSS, (LOSS,))):
        if kind is Loss.MSE:
            error = sub(prediction, target)
            losses = mul(error, error)
        else:
            losses = SoftmaxCrossEntropy()(prediction, target)
        loss = ReduceMean(keepdims=False)(losses)
    return replace(model, inputs=(*model.inputs, target), outputs={LOSS: loss})


def _fed_by_queue(graph: Graph) -> Graph:
    inputs = []
    for value in graph.inputs:
        with origin(value.node.origin):
            inputs.append(Input(value.type)())
    with origin(Origin("get next", tuple(f"{value.name}/batch" for value in inputs))):
        batch = GetNext().node(*inputs)
    taken = {value.node: [output] for value, output in zip(graph.inputs, batch.outputs, strict=True)}
    fed = rebuild(graph, lambda node, copy: taken.get(node, copy))
    return replace(fed, inputs=tuple(inputs), effects=(batch, *fed.effects))


def _name(parameter: Value) -> str:
    assert isinstance(parameter.op, Variable)
    return parameter.op.name


def _holders(parameter: Value, options: TrainingOptions) -> tuple[Group, ...]:
    matches = (groups for pattern, groups in options.replicas if matching(pattern, [_name(parameter)]))
    return next(matches, options.data_parallel)


def _updates(grads: Mapping[Value, Value], options: TrainingOptions) -> Sequence[Node]:
    def state(name: str, type: TensorType) -> Value:
        return Variable(Weight.filled(type, 0), name)()

    with origin(Origin("count step")):
        step = Increment()(state("optimizer/step", TensorType(np.dtype(np.int32), ())))
    updates = []
    for weight, grad in grads.items():
        name = _name(weight)
        # Narrow floats would lose the small steps that the optimiser's state gathers.
        wide = weight.type.with_dtype(np.promote_types(weight.dtype, np.float32))
        with origin(Origin(f"{name}/update")):
            match options.optimizer:
                case Optimizer.SGD:
                    updates.append(ApplySGD(options.lr).node(weight, grad))
                case Optimizer.MOMENTUM:
                    updates.append(ApplyMomentum(options.lr).node(weight, state(f"{name}/velocity", wide), grad))
                case Optimizer.ADAMW:
                    moments = state(f"{name}/mean", wide), state(f"{name}/square", wide)
                    updates.append(ApplyAdamW(options.lr).node(weight, *moments, grad, step))
    return updates
