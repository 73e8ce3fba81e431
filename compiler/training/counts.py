"""Makes a loss that is a mean over some of its terms, such as the targets that are not -100, that of the whole batch.

Each rank and micro-batch would divide its sum by its own count, and the mean of those quotients is not the whole
batch's. So the step takes the divisor as an input, and the host gives every part the mean of all their counts.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npulab.compiler.graph import Graph, Node, Value, Weight
from npulab.compiler.graph.names import unique_names
from npulab.compiler.graph.order import reachable
from npulab.compiler.ops.activations import Neg
from npulab.compiler.ops.arithmetic import Add, Div, Mul, Sub
from npulab.compiler.ops.cross_entropy import IGNORED_CLASS
from npulab.compiler.ops.logic import Cast, cast_if_needed
from npulab.compiler.ops.reduction import ReduceSum
from npulab.compiler.ops.shapes import widened
from npulab.compiler.ops.storage import Constant, Input, Variable, named_input
from npulab.compiler.ops.training import Assignment
from npulab.compiler.ops.views import View, reshape
from npulab.compiler.passes.rewrite import ancestors, rebuild
from npulab.simulator.errors import InputError
from npulab.simulator.program.tensors import Array, TensorType, is_float


@dataclass(frozen=True)
class Divisors:
    """The divisors that a step takes as inputs."""

    sums: Mapping[str, Value]
    """By each input's name, the sum that the model would have divided by."""

    def of_stage(self, stage: Graph) -> tuple[Graph, "Divisors"]:
        """The divisors that a pipeline stage takes, and the stage with all inputs from which its host counts them."""
        names = {value.name for value in stage.inputs}
        sums = {name: total for name, total in self.sums.items() if name in names}
        counted = (node.output for node in ancestors(sums.values()) if isinstance(node.op, Input))
        missing = (named_input(value.name, value.type) for value in counted if value.name not in names)
        return replace(stage, inputs=(*stage.inputs, *missing)), Divisors(sums)

    def means_over(self, parts: Sequence[Mapping[str, Array]]) -> dict[str, float]:
        """Each input's value, from the inputs of all the parts of a global batch."""
        means = {name: float(np.mean([_count(total, part) for part in parts])) for name, total in self.sums.items()}
        if means and not any(means.values()):
            raise InputError(
                f"every target is {IGNORED_CLASS} or masked, which the loss leaves out, so there is nothing to learn"
            )
        return means


def lift_counts(graph: Graph, trained: Collection[str]) -> tuple[Graph, Divisors]:
    """`graph`, whose first output is its loss, with an input in place of each count that the host can work out."""
    assigned = (node.inputs[0].op for node in graph.effects if isinstance(node.op, Assignment))
    changing = {*trained, *(op.name for op in assigned if isinstance(op, Variable))}
    counts = [
        count
        for loss in list(graph.outputs.values())[:1]
        for count in dict.fromkeys(_divisors(loss))
        if _is_known_to_host(count, changing) and _only_divides(count, graph)
    ]
    names = unique_names([*(value.name for value in graph.inputs), *["loss/count"] * len(counts)])[len(graph.inputs) :]
    dtype = widened(next(iter(graph.outputs.values())).type).dtype if counts else np.dtype(np.float32)
    inputs = [named_input(name, TensorType(dtype, ())) for name in names]
    given = {form: new for count, new in zip(counts, inputs, strict=True) for form in _forms(count, graph)}

    def divisor(node: Node, copy: Node) -> Node | Sequence[Value]:
        if node.outputs and node.output in given and is_float(node.output.dtype):
            return [reshape(cast_if_needed(given[node.output], node.output.dtype), node.output.shape)]
        return copy

    lifted = rebuild(graph, divisor) if counts else graph
    return replace(lifted, inputs=(*lifted.inputs, *inputs)), Divisors(dict(zip(names, counts, strict=True)))


def _divisors(loss: Value) -> Iterator[Value]:
    """The second sum in each term of `loss` that divides one sum by another."""
    for term in sorted(reachable([loss], _terms), key=lambda value: value.node.serial):
        match term:
            case Value(Div(), [total, count]) if any(_is_sum(each) for each in reachable([total], _terms)):
                while isinstance(count.op, View | Cast):
                    (count,) = count.inputs
                if _is_sum(count):
                    yield count


def _is_sum(value: Value) -> bool:
    return isinstance(value.op, ReduceSum)


def _terms(value: Value) -> Sequence[Value]:
    """The values of which this one is a sum with fixed weights."""
    match value:
        case Value(View() | Cast() | Neg() | Add() | Sub(), operands):
            return operands
        case Value(Mul(), [a, b]) if a.weight or b.weight:
            return a, b
        case Value(Div(), [a, b]) if b.weight:
            return [a]
    return ()


def _forms(count: Value, graph: Graph) -> set[Value]:
    """The count, in whatever shape and dtype."""
    return reachable([count], lambda form: (n.output for n in graph.readers[form] if isinstance(n.op, View | Cast)))


def _only_divides(count: Value, graph: Graph) -> bool:
    """A backward pass that came with its model divides by the count too. Any other use would be changed wrongly."""
    forms = _forms(count, graph)
    readers = (node for form in forms for node in graph.readers[form] if not isinstance(node.op, View | Cast))
    return all(isinstance(node.op, Div) and node.inputs[0] not in forms for node in readers)


def _is_known_to_host(count: Value, changing: Collection[str]) -> bool:
    if any(isinstance(node.op, Variable) and node.op.name in changing for node in ancestors([count])):
        return False
    return _folded(count, lambda value: Weight(value.type)) is not None


def _count(total: Value, inputs: Mapping[str, Array]) -> float:
    weight = _folded(total, lambda value: Weight.of(inputs[value.name]))
    assert weight
    return float(weight.load().item())


def _folded(value: Value, content: Callable[[Value], Weight]) -> Weight | None:
    """`value` as a weight, if it follows from the inputs' `content` and the variables' first values."""

    def known(node: Node, copy: Node) -> Node:
        match node.op:
            case Input():
                return Constant(content(node.output)).node()
            case Variable(initial):
                return Constant(initial).node()
        return copy

    return rebuild(Graph((), {"": value}), known).outputs[""].weight
