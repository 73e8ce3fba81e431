"""Functions of one element. Each gives its values and its slope, from which one kernel makes any gradient."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from npulab.compiler.graph import Node, Op, Value
from npulab.compiler.graph.op import STORED_WITH_ITS_NAME
from npulab.simulator.program.tensors import Array, TensorType


class Unary(Op, abstract=True):
    pointwise = True
    slope_of_output: ClassVar[bool] = False
    """Whether `slope` takes the output. The next layer's gradient keeps that anyway, so the input can go early."""
    gradient_instructions: ClassVar[int | None] = None
    """The `vector_instructions` of its gradient's kernel."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def slope(self, at: Array, /) -> Any:
        raise NotImplementedError

    def gradient(self, node: Node, grad: Value) -> Sequence[Value | None]:
        return [UnaryGrad(self)(grad, node.output if self.slope_of_output else node.inputs[0])]


class UnaryGrad(Op):
    domain = None
    pointwise = True

    forward: Annotated[Unary, *STORED_WITH_ITS_NAME]

    @property
    def type_name(self) -> str:
        return f"{self.forward.type_name}Grad"

    def infer(self, grad: TensorType, at: TensorType) -> TensorType:
        return grad

    def compute(self, grad: Array, at: Array) -> Any:
        return grad * self.forward.slope(at)


def _erf(x: Array) -> Any:
    from scipy.special import erf  # slow to import, and most models never need it

    return erf(x)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


class Relu(Unary):
    gradient_instructions = 3
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return np.maximum(x, 0)

    def slope(self, y: Array) -> Any:
        return y > 0


class LeakyRelu(Unary):
    vector_instructions = 2

    alpha: float = 0.01

    def compute(self, x: Array) -> Any:
        return np.where(x < 0, self.alpha * x, x)

    def slope(self, x: Array) -> Any:
        return np.where(x > 0, 1, self.alpha)


class Elu(Unary):
    vector_instructions = 5

    alpha: float = 1.0

    def compute(self, x: Array) -> Any:
        return np.where(x < 0, self.alpha * np.expm1(x), x)

    def slope(self, x: Array) -> Any:
        return np.where(x > 0, 1, self.alpha * np.exp(x))


class Clip(Unary):
    vector_instructions = 2

    min: int | float | None = None
    max: int | float | None = None

    def compute(self, x: Array) -> Any:
        raised = x if self.min is None else np.maximum(x, self.min)
        return raised if self.max is None else np.minimum(raised, self.max)

    def slope(self, x: Array) -> Any:
        return self.compute(x) == x


class Sigmoid(Unary):
    vector_instructions = 5
    gradient_instructions = 3
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return _sigmoid(x)

    def slope(self, y: Array) -> Any:
        return y * (1 - y)


class HardSigmoid(Unary):
    vector_instructions = 3
    slope_of_output = True

    alpha: float = 0.2
    beta: float = 0.5

    def compute(self, x: Array) -> Any:
        return np.clip(self.alpha * x + self.beta, 0, 1)

    def slope(self, y: Array) -> Any:
        return self.alpha * ((y > 0) & (y < 1))


class HardSwish(Unary):
    vector_instructions = 5

    def compute(self, x: Array) -> Any:
        return x * np.clip(x / 6 + 0.5, 0, 1)

    def slope(self, x: Array) -> Any:
        return np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0)


class Swish(Unary):
    vector_instructions = 7

    alpha: float = 1.0

    def compute(self, x: Array) -> Any:
        return x * _sigmoid(self.alpha * x)

    def slope(self, x: Array) -> Any:
        gate = _sigmoid(self.alpha * x)
        return gate * (1 + self.alpha * x * (1 - gate))


class Softplus(Unary):
    vector_instructions = 7

    def compute(self, x: Array) -> Any:
        return np.logaddexp(x, 0)

    def slope(self, x: Array) -> Any:
        return _sigmoid(x)


class Tanh(Unary):
    vector_instructions = 7
    gradient_instructions = 3
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return np.tanh(x)

    def slope(self, y: Array) -> Any:
        return 1 - y * y


class Erf(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return _erf(x)

    def slope(self, x: Array) -> Any:
        return 2 / math.sqrt(math.pi) * np.exp(-x * x)


class Gelu(Unary):
    vector_instructions = 12
    gradient_instructions = 20

    CUBIC: ClassVar[float] = 0.044715
    SCALE: ClassVar[float] = math.sqrt(2 / math.pi)

    approximate: Literal["none", "tanh"] = "none"

    def compute(self, x: Array) -> Any:
        return x * (1 + self._gate(x)) / 2

    def slope(self, x: Array) -> Any:
        gate = self._gate(x)
        rise = np.exp(-x * x / 2) if self.approximate == "none" else (1 - gate * gate) * (1 + 3 * self.CUBIC * x * x)
        return (1 + gate + x * self.SCALE * rise) / 2

    def _gate(self, x: Array) -> Any:
        if self.approximate == "none":
            return _erf(x / math.sqrt(2))
        return np.tanh(self.SCALE * x * (1 + self.CUBIC * x * x))


class Exp(Unary):
    vector_instructions = 2
    unbounded = True
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return np.exp(x)

    def slope(self, y: Array) -> Any:
        return y


class Log(Unary):
    vector_instructions = 2
    unbounded = True

    def compute(self, x: Array) -> Any:
        return np.log(x)

    def slope(self, x: Array) -> Any:
        return 1 / x


class Sqrt(Unary):
    vector_instructions = 2
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return np.sqrt(x)

    def slope(self, y: Array) -> Any:
        return 0.5 / y


class Reciprocal(Unary):
    vector_instructions = 2
    unbounded = True
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return 1 / x

    def slope(self, y: Array) -> Any:
        return -y * y


class Abs(Unary):
    def compute(self, x: Array) -> Any:
        return np.abs(x)

    def slope(self, x: Array) -> Any:
        return np.sign(x)


class Neg(Unary):
    def compute(self, x: Array) -> Any:
        return -x

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        return [self(grad)]


class Sin(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return np.sin(x)

    def slope(self, x: Array) -> Any:
        return np.cos(x)


class Cos(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return np.cos(x)

    def slope(self, x: Array) -> Any:
        return -np.sin(x)


class Staircase(Unary, abstract=True):
    """Flat wherever it has a slope, so no gradient flows through it."""

    function: ClassVar[np.ufunc]

    def compute(self, x: Array) -> Any:
        return self.function(x)

    def gradient(self, node: Node, grad: Value) -> Sequence[None]:
        return [None]


class Floor(Staircase):
    function = np.floor


class Ceil(Staircase):
    function = np.ceil


class Round(Staircase):
    function = np.rint


class Sign(Staircase):
    function = np.sign
