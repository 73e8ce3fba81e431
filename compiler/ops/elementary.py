"""The rarer functions of one element: trigonometric, hyperbolic, and the activations that few networks use."""

from typing import Any

import numpy as np

from npulab.compiler.ops.activations import Unary
from npulab.simulator.program.tensors import Array


class Tan(Unary):
    vector_instructions = 12
    unbounded = True
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return np.tan(x)

    def slope(self, y: Array) -> Any:
        return 1 + y * y


class Asin(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return np.arcsin(x)

    def slope(self, x: Array) -> Any:
        return 1 / np.sqrt(1 - x * x)


class Acos(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return np.arccos(x)

    def slope(self, x: Array) -> Any:
        return -1 / np.sqrt(1 - x * x)


class Atan(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return np.arctan(x)

    def slope(self, x: Array) -> Any:
        return 1 / (1 + x * x)


class Sinh(Unary):
    unbounded = True

    def compute(self, x: Array) -> Any:
        return np.sinh(x)

    def slope(self, x: Array) -> Any:
        return np.cosh(x)


class Cosh(Unary):
    unbounded = True

    def compute(self, x: Array) -> Any:
        return np.cosh(x)

    def slope(self, x: Array) -> Any:
        return np.sinh(x)


class Asinh(Unary):
    def compute(self, x: Array) -> Any:
        return np.arcsinh(x)

    def slope(self, x: Array) -> Any:
        return 1 / np.hypot(x, 1)


class Acosh(Unary):
    def compute(self, x: Array) -> Any:
        return np.arccosh(x)

    def slope(self, x: Array) -> Any:
        return 1 / np.sqrt(x * x - 1)


class Atanh(Unary):
    unbounded = True

    def compute(self, x: Array) -> Any:
        return np.arctanh(x)

    def slope(self, x: Array) -> Any:
        return 1 / (1 - x * x)


class Log1p(Unary):
    unbounded = True

    def compute(self, x: Array) -> Any:
        return np.log1p(x)

    def slope(self, x: Array) -> Any:
        return 1 / (1 + x)


class Expm1(Unary):
    unbounded = True
    slope_of_output = True

    def compute(self, x: Array) -> Any:
        return np.expm1(x)

    def slope(self, y: Array) -> Any:
        return y + 1


class Selu(Unary):
    vector_instructions = 5

    alpha: float = 1.6732631921768188
    gamma: float = 1.0507010221481323

    def compute(self, x: Array) -> Any:
        return self.gamma * np.where(x > 0, x, self.alpha * np.expm1(x))

    def slope(self, x: Array) -> Any:
        return self.gamma * np.where(x > 0, 1, self.alpha * np.exp(x))


class Celu(Unary):
    vector_instructions = 5

    alpha: float = 1.0

    def compute(self, x: Array) -> Any:
        return np.where(x > 0, x, self.alpha * np.expm1(x / self.alpha))

    def slope(self, x: Array) -> Any:
        return np.where(x > 0, 1, np.exp(x / self.alpha))


class ThresholdedRelu(Unary):
    alpha: float = 1.0

    def compute(self, x: Array) -> Any:
        return np.where(x > self.alpha, x, 0)

    def slope(self, x: Array) -> Any:
        return x > self.alpha


class Softsign(Unary):
    def compute(self, x: Array) -> Any:
        return x / (1 + np.abs(x))

    def slope(self, x: Array) -> Any:
        return (1 + np.abs(x)) ** -2


class Mish(Unary):
    vector_instructions = 12

    def compute(self, x: Array) -> Any:
        return x * np.tanh(np.logaddexp(x, 0))

    def slope(self, x: Array) -> Any:
        gate = np.tanh(np.logaddexp(x, 0))
        return gate + x * (1 - gate * gate) / (1 + np.exp(-x))
