"""The device's ops for training: clipping, and updates that write variables in place."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, Value
from npulab.compiler.graph.layouts import Choice, Layouts, Types, elementwise, images
from npulab.compiler.graph.op import DEVICE_DOMAIN
from npulab.compiler.graph.sharding import ShardingRule
from npulab.simulator.program.tensors import Array, DType, Layout, TensorType
from npulab.simulator.program.work import OpClass

STEPS = "steps"
"""The part of an optimiser's state that counts a parameter's updates."""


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

    def sharding(self, node: Node) -> ShardingRule:
        return ShardingRule(pinned=self.overwrites(node))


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


class Accumulate(Assignment):
    """Adds `term / scale` to a total over a step's micro-batches. The first of them starts it afresh."""

    op_class = OpClass.ELEMENTWISE
    vector_instructions = 2
    pointwise = True

    scale: float = 1.0

    def infer(self, total: TensorType, term: TensorType, micro_batch: TensorType) -> TensorType:
        return total

    def compute(self, total: Array, term: Array, micro_batch: Array) -> Any:
        return total + term / self.scale if micro_batch else term / self.scale


class AddSquares(Op):
    """Its last input, plus `weight` times the sum of the squares of all the others' elements."""

    domain = None
    op_class = OpClass.REDUCE

    weight: float = 1.0

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[-1]

    def compute(self, *operands: Array) -> Any:
        *tensors, total = operands
        return total + self.weight * sum(np.square(tensor).sum() for tensor in tensors)

    def layouts(self, inputs: Types, outputs: Types) -> Layouts:
        return [*(Choice(group=position) for position in range(len(inputs) - 1)), Layout.ND, Layout.ND]


class ClipFactor(Op):
    """What brings the gradients' norm down to `max_norm`, from the sum of their squares, as in `clip_grad_norm_`."""

    domain = None
    op_class = OpClass.OPTIMIZER

    max_norm: float
    share: float = 1.0
    """What the gradients are yet to be multiplied by."""

    def infer(self, squares: TensorType) -> TensorType:
        return squares

    def compute(self, squares: Array) -> Any:
        return np.minimum(self.max_norm / (self.share * np.sqrt(squares) + 1e-6), 1)


class Update(Assignment, abstract=True):
    """An optimiser's step, in one kernel.

    Its inputs are a parameter, any master of that, the optimiser's `state`, the gradient, and any factor that clips it.
    """

    pointwise = True
    state: ClassVar[tuple[str, ...]] = ()

    lr: float
    _: KW_ONLY
    share: float = 1.0
    """What the gradient is multiplied by first."""
    rounds_to: DType | None = None
    """The dtype of a parameter that has a float32 master. The master takes the step, and the parameter follows it."""

    def step(self, weight: Array, grad: Array, /, *state: Array) -> tuple[Any, ...]:
        """The next weight, and the next state."""
        raise NotImplementedError

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        if len(operands) - self._written not in (1, 2):
            raise ShapeError(f"needs {self._written} variable(s) and a gradient, got {len(operands)} inputs")
        return operands[: self._written]

    def compute(self, *operands: Array) -> tuple[Any, ...]:
        (weight, *state), (grad, *clip) = operands[: self._written], operands[self._written :]
        grad = grad * math.prod(clip, start=self.share)
        if self.rounds_to is None:
            return self.step(weight, grad, *state)
        master, *state = state
        # Another model on the runtime, or this one's forward pass, may have written the parameter since the last step.
        master, *state = self.step(np.where(master.astype(self.rounds_to) == weight, master, weight), grad, *state)
        return master, master, *state

    def gradient_of(self, node: Node) -> Value:
        return node.inputs[self._written]

    @property
    def _written(self) -> int:
        return 1 + (self.rounds_to is not None) + len(self.state)


class ApplySGD(Update):
    def step(self, weight: Array, grad: Array, /, *state: Array) -> tuple[Any, ...]:
        return (weight - self.lr * grad,)


class ApplyMomentum(Update):
    state = ("velocity",)

    momentum: float = 0.9

    def step(self, weight: Array, grad: Array, /, *state: Array) -> tuple[Any, ...]:
        velocity = self.momentum * state[0] + grad
        return weight - self.lr * velocity, velocity


class ApplyAdamW(Update):
    vector_instructions = 12
    state = ("mean", "square", STEPS)

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01

    def step(self, weight: Array, grad: Array, /, *state: Array) -> tuple[Any, ...]:
        mean, square, steps = state
        step = int(steps) + 1
        mean = self.beta1 * mean + (1 - self.beta1) * grad
        square = self.beta2 * square + (1 - self.beta2) * grad * grad
        spread = np.sqrt(square / (1 - self.beta2**step)) + self.epsilon
        rate = self.lr / (1 - self.beta1**step)
        return weight * (1 - self.lr * self.weight_decay) - rate * mean / spread, mean, square, step
