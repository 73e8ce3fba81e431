"""Sums of products in Einstein's notation."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from npulab.compiler.graph import Node, Op, ShapeError, UnsupportedError, Value
from npulab.compiler.graph.layouts import Types, plain
from npulab.compiler.graph.sharding import ShardingRule
from npulab.compiler.ops.arithmetic import Expand
from npulab.compiler.ops.reduction import sum_to_shape
from npulab.compiler.ops.shapes import broadcast, common_dtype
from npulab.compiler.ops.views import reshape
from npulab.simulator.program.tensors import Array, Shape, TensorType
from npulab.simulator.program.work import Engine, OpClass, Work

ELLIPSIS = "..."
TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class Equation(NamedTuple):
    """A parsed equation, with a letter for every axis and the result written out."""

    terms: tuple[str, ...]
    result: str
    sizes: dict[str, int]

    def shape(self, letters: Iterable[str]) -> Shape:
        return tuple(self.sizes[letter] for letter in letters)


def einsum(terms: Sequence[str], result: str) -> "Einsum":
    return Einsum(f"{','.join(terms)}->{result}")


class Einsum(Op):
    op_class = OpClass.MATMUL
    layouts = staticmethod(plain)

    equation: str

    def infer(self, *operands: TensorType) -> TensorType:
        equation = self.parsed([operand.shape for operand in operands])
        return TensorType(common_dtype(*operands), equation.shape(equation.result))

    def compute(self, *operands: Array) -> Any:
        terms, result, _ = self.parsed([operand.shape for operand in operands])
        return np.einsum(einsum(terms, result).equation, *operands, optimize=True)

    def work(self, inputs: Types, outputs: Types) -> Work:
        """Count it as a batch of matrix products of the last operand with the others, if it sums across them."""
        equation = self.parsed([operand.shape for operand in inputs])
        left, right, kept = set("".join(equation.terms[:-1])), set(equation.terms[-1]), set(equation.result)
        if not left & right - kept:
            engine = Engine.CPU if inputs[0].dtype == np.float64 else Engine.VECTOR
            op_class = OpClass.ELEMENTWISE if left | right == kept else OpClass.REDUCE
            return Work(self.type_name, op_class, engine, tuple(inputs), tuple(outputs))
        roles = left & right & kept, left & kept - right, right & kept - left, left & right - kept
        batch, rows, columns, depth = (math.prod(equation.shape(letters)) for letters in roles)
        matrices = inputs[0].with_shape((batch, rows, depth)), inputs[-1].with_shape((batch, depth, columns))
        return super().work(matrices, (outputs[0].with_shape((batch, rows, columns)),))

    def gradient(self, node: Node, grad: Value) -> Sequence[Value]:
        terms, result, _ = self.parsed([value.shape for value in node.inputs])
        grads = []
        for position, (term, value) in enumerate(zip(terms, node.inputs, strict=True)):
            if len(set(term)) < len(term):
                raise UnsupportedError("Einsum has no gradient through a diagonal")
            others = [result, *terms[:position], *terms[position + 1 :]]
            shared = [letter for letter in term if letter in "".join(others)]
            summed = einsum(others, "".join(shared))(grad, *node.inputs[:position], *node.inputs[position + 1 :])
            sizes = dict(zip(shared, summed.shape, strict=True))
            aligned = reshape(summed, [sizes.get(letter, 1) for letter in term])
            grads.append(sum_to_shape(Expand(value.shape)(aligned), value.shape))
        return grads

    def parsed(self, shapes: Sequence[Shape]) -> Equation:
        given, arrow, result = self.equation.replace(" ", "").partition("->")
        terms = given.split(",")
        if len(terms) != len(shapes) or not all(re.fullmatch(TERM, term) for term in (*terms, result)):
            raise ShapeError(f"{self.equation!r} is not an equation for {len(shapes)} input(s)")
        if not arrow:
            counts = Counter(filter(str.isalpha, given))
            result = ELLIPSIS + "".join(sorted(letter for letter, count in counts.items() if count == 1))
        spare = "".join(letter for letter in ascii_letters if letter not in self.equation)
        unnamed = [len(shape) - len(term.replace(ELLIPSIS, "")) for term, shape in zip(terms, shapes, strict=True)]
        spare = spare[: max(unnamed)]
        terms = [term.replace(ELLIPSIS, spare[len(spare) - rank :]) for term, rank in zip(terms, unnamed, strict=True)]
        result, sizes = result.replace(ELLIPSIS, spare), self._sizes(terms, shapes)
        if len(set(result)) < len(result) or not sizes.keys() >= set(result):
            raise ShapeError(f"the result of {self.equation!r} must name axes of its inputs, each once")
        return Equation(tuple(terms), result, sizes)

    def sharding(self, node: Node) -> ShardingRule:
        terms, result, _ = self.parsed([value.shape for value in node.inputs])
        return ShardingRule(terms, [result])

    def _sizes(self, terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
        """Return each letter's size. An axis of size 1 stretches to match another input's, but not its own input's."""
        sizes: dict[str, int] = {}
        for term, shape in zip(terms, shapes, strict=True):
            own = dict(zip(term, shape, strict=False))
            if len(term) != len(shape) or tuple(map(own.get, term)) != shape:
                raise ShapeError(f"{self.equation!r} does not fit an input of {list(shape)}")
            sizes |= {letter: broadcast((size,), (sizes.get(letter, 1),))[0] for letter, size in own.items()}
        return sizes
