"""The device's ops for training: a fused loss, and updates that write variables in place."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Layouts, Types, elementwise, images, plain
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.ops.reduction import LogSoftmax, Softmax
from npulab.compiler.ops.shapes import floating, widened
from npulab.simulator.program.tensors import Array, TensorType
from npulab.simulator.program.work import OpClass

IGNORED_CLASS = -100
"""As in PyTorch, a row with this target takes no part in the loss."""


class SoftmaxCrossEntropy(Op):
    """The loss of each row of logits, in at least float32. The classes lie along the last axis."""

    domain = None
    version = 2
    op_class = OpClass.SOFTMAX
    vector_instructions = 6  # a softmax's, without its division

    ignore_index: int = IGNORED_CLASS
    """A row with this target has no loss and no gradient."""

    def infer(self, logits: TensorType, target: TensorType) -> TensorType:
        if target.dtype.kind != "i" or not logits.rank or target.shape != logits.shape[:-1]:
            raise ShapeError(f"logits {logits} need integer targets of shape {list(logits.shape[:-1])}, got {target}")
        return widened(floating(logits)).with_shape(target.shape)

    def compute(self, logits: Array, target: Array) -> Any:
        classes, counts = logits.shape[-1], target != self.ignore_index
        chosen = np.where(counts, target, 0)
        if (wrong := chosen[(chosen < 0) | (chosen >= classes)]).size:
            raise ShapeError(f"target {wrong.flat[0]} is not one of the classes 0 to {classes - 1}")
        return np.where(counts, -np.take_along_axis(LogSoftmax().compute(logits), chosen[..., None], -1)[..., 0], 0)

    def index_limit(self, node: Node, position: int) -> int | None:
        return node.inputs[0].shape[-1] if position == 1 else None

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        return SoftmaxCrossEntropyGrad(self.ignore_index)(*node.inputs, node.output, grad), None


class SoftmaxCrossEntropyGrad(Op):
    """The gradient of the logits, in their dtype, from the rows' losses and the gradients of those.

    A row's loss implies its softmax's divisor. So the kernel makes one pass, and may store its result over the logits.
    """

    domain = None
    vector_instructions = 6
    layouts = staticmethod(plain)

    ignore_index: int = IGNORED_CLASS

    def infer(self, logits: TensorType, target: TensorType, losses: TensorType, grad: TensorType) -> TensorType:
        return logits

    def compute(self, logits: Array, target: Array, losses: Array, grad: Array) -> Any:
        slope, counts = Softmax().compute(logits), target != self.ignore_index
        np.put_along_axis(slope, np.where(counts, target, 0)[..., None], np.expm1(-losses)[..., None], -1)
        slope *= grad[..., None]
        slope[~counts] = 0
        return slope


class Assignment(Op, abstract=True):
    """Its outputs are new values of its first inputs, stored in their place."""

    domain: ClassVar[str | None] = None
    op_class = OpClass.OPTIMIZER
    has_effect = True

    def node(self, *arguments: Value | None, after: Sequence[Node] = ()) -> Node:
        node = super().node(*arguments, after=after)
        if fixed := [node.inputs[at] for at in self.overwrites(node) if node.inputs[at].weight]:
            raise ShapeError(f"it would change the constant {fixed[0].name!r}; make that a Variable")
        return node

    def overwrites(self, node: Node) -> Sequence[int]:
        return range(len(node.outputs))

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        return elementwise(inputs, outputs)


class Assign(Assignment):
    domain = DEVICE_DOMAIN
    op_class = OpClass.COPY

    def infer(self, variable: TensorType, value: TensorType) -> TensorType:
        if variable != value:
            raise ShapeError(f"cannot assign {value} to {variable}")
        return variable

    def compute(self, variable: Array, value: Array) -> Array:
        return value


class RunningStatistics(Op):
    """A batch norm's running mean and variance, moved toward those of the batch."""

    domain: ClassVar[str | None] = DEVICE_DOMAIN
    op_class = OpClass.NORM

    momentum: float
    """The share of the old values that stays."""
    correction: int = 0
    """What the variance's divisor lacks of the number of samples: 0 in ONNX, and 1 in PyTorch."""

    def infer(self, mean: TensorType, variance: TensorType, x: TensorType) -> tuple[TensorType, TensorType]:
        return mean, variance

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        return images(inputs, outputs)

    def compute(self, mean: Array, variance: Array, x: Array) -> tuple[Any, Any]:
        axes, kept = (0, *range(2, x.ndim)), self.momentum
        return kept * mean + (1 - kept) * x.mean(axes), kept * variance + (1 - kept) * x.var(axes, ddof=self.correction)


class UpdateStatistics(RunningStatistics, Assignment):
    domain = None


class Update(Assignment, abstract=True):
    """An optimiser's step. Its inputs are a parameter, the optimiser's state for it, and its gradient."""

    pointwise = True

    lr: float
    _: KW_ONLY
    share: float = 1.0
    """What the gradient is multiplied by first."""

    def gradient_of(self, node: Node) -> Value:
        return node.inputs[len(node.outputs)]


class ApplySGD(Update):
    def infer(self, weight: TensorType, grad: TensorType) -> TensorType:
        return weight

    def compute(self, weight: Array, grad: Array) -> Any:
        return weight - self.lr * self.share * grad


class ApplyMomentum(Update):
    momentum: float = 0.9

    def infer(self, weight: TensorType, velocity: TensorType, grad: TensorType) -> tuple[TensorType, ...]:
        return weight, velocity

    def compute(self, weight: Array, velocity: Array, grad: Array) -> tuple[Any, Any]:
        velocity = self.momentum * velocity + self.share * grad
        return weight - self.lr * velocity, velocity


class ApplyAdamW(Update):
    vector_instructions = 12

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01

    def infer(
        self, weight: TensorType, mean: TensorType, square: TensorType, steps: TensorType, grad: TensorType
    ) -> tuple[TensorType, ...]:
        return weight, mean, square, steps

    def compute(self, weight: Array, mean: Array, square: Array, steps: Array, grad: Array) -> tuple[Any, ...]:
        step, grad = int(steps) + 1, self.share * grad
        mean = self.beta1 * mean + (1 - self.beta1) * grad
        square = self.beta2 * square + (1 - self.beta2) * grad * grad
        spread = np.sqrt(square / (1 - self.beta2**step)) + self.epsilon
        rate = self.lr / (1 - self.beta1**step)
        return weight * (1 - self.lr * self.weight_decay) - rate * mean / spread, mean, square, step
