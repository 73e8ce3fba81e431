"""Reverse-mode differentiation. Each op knows its own rule; this joins them up."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from npulab.compiler.graph import Node, ShapeError, UnsupportedError, Value, origin
from npulab.compiler.ops.arithmetic import Sum
from npulab.compiler.ops.collectives import Communication, Recv
from npulab.compiler.ops.composite import Composite
from npulab.compiler.ops.reduction import sum_to_shape
from npulab.compiler.ops.storage import Input, zeros
from npulab.compiler.ops.views import StopGradient
from npulab.compiler.passes.rewrite import ancestors
from npulab.simulator.errors import InputError, some
from npulab.simulator.program.scope import Phase
from npulab.simulator.program.tensors import TensorType, is_float

MOST_FLAGS = 40


class Backward(NamedTuple):
    gradients: Mapping[Value, Value]
    """Of the sources that the seeds depend on, in the order in which they become whole."""
    exchanges: Sequence[Node] = ()
    """Peers count on these, whether or not this rank needs their results."""


class Gradient(Composite):
    """Takes a result, its gradient and the operands that it was computed from, and gives the gradient of each operand.

    So a backward pass that another framework has derived can ask for the device's own kernels.
    """

    def infer(self, result: TensorType, grad: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        if grad != result or not operands:
            raise ShapeError(f"needs a result, a gradient of its type and its operands, got {result} and {grad}")
        return operands

    def parts(self, node: Node) -> Sequence[Value]:
        result, grad, *operands = node.inputs
        between = ancestors([result], stop=operands.__contains__)
        if any(isinstance(each.op, Input) for each in between):
            raise InputError(f"node {node.name!r} needs the nodes between its operands and {result.name!r}")
        found = backpropagate(between, {result: grad}, operands).gradients
        return [found.get(operand) or zeros(operand.type) for operand in operands]


def backpropagate(
    nodes: Sequence[Node],
    seeds: Mapping[Value, Value],
    sources: Collection[Value],
    enclosed: Mapping[str, Node] = MappingProxyType({}),
) -> Backward:
    """Carry the gradients `seeds` back through `nodes`, to `sources`.

    `enclosed` names the parameters that lie in a node's bodies, where no gradient reaches.
    """
    varying = _varying(nodes, sources)
    terms: defaultdict[Value, list[Value]] = defaultdict(list, {value: [grad] for value, grad in seeds.items()})
    unvisited = Counter(value for node in nodes for value in node.inputs if value in sources)
    gradients: dict[Value, Value] = {}
    exchanges: list[Node] = []
    missing = {f"{node.op.type_name} has no gradient": node.name for node in enclosed.values()}
    cut_off: list[Value] = []
    for node in reversed(nodes):
        with origin(node.origin.derived("grad").in_phase(Phase.BACKWARD)):
            try:
                grads = _input_gradients(node, terms, varying, exchanges)
            except UnsupportedError as error:
                missing[str(error)] = node.name
                cut_off += node.inputs
                grads = [zeros(value.type) for value in node.inputs]  # go on, so as to list every such op
            for value, grad in zip(node.inputs, grads, strict=False):
                if grad and value in varying:
                    terms[value].append(sum_to_shape(grad, value.shape))
            for value in (value for value in node.inputs if value in sources):
                unvisited[value] -= 1
                if not unvisited[value] and terms[value]:
                    gradients[value] = _total(terms.pop(value))
    if missing:
        unreached = set(ancestors(cut_off))
        names = [*(value.name for value in sources if value.node in unreached), *enclosed]
        raise _no_gradient(missing, list(dict.fromkeys(names)))
    return Backward(gradients, exchanges)


def _no_gradient(nodes: Mapping[str, str], parameters: Sequence[str]) -> InputError:
    listed = "".join(f"\n  node {name!r}: {reason}" for reason, name in nodes.items())
    flags = some((f"--freeze {shlex.quote(name)}" for name in parameters), " ", MOST_FLAGS)
    freezing = f", or freeze the parameters before them: {flags}" if parameters else ""
    return InputError(f"cannot train this model:{listed}\n  cut them off with --outputs{freezing}")


def _varying(nodes: Sequence[Node], sources: Collection[Value]) -> set[Value]:
    """The values that depend on a source. What comes from another rank may depend on that rank's."""
    varying = set(sources)
    for node in nodes:
        if isinstance(node.op, StopGradient):
            continue
        if isinstance(node.op, Communication) or not varying.isdisjoint(node.inputs):
            varying.update(value for value in node.outputs if is_float(value.dtype))
    return varying


def _input_gradients(
    node: Node, terms: dict[Value, list[Value]], varying: Collection[Value], exchanges: list[Node]
) -> Sequence[Value | None]:
    op = node.op
    if isinstance(op, Communication):
        if not is_float((*node.inputs, *node.outputs)[0].dtype):
            return ()
        grads = [_total(terms.pop(value, []) or [zeros(value.type)]) for value in node.outputs]
        if isinstance(op, Recv):
            exchanges.append(op.send_back(*grads))
            return ()
        results = op.gradient(node, *grads)
        exchanges.extend(grad.node for grad in results if grad)
        return results
    if not any(value in varying for value in node.inputs) or not any(terms.get(value) for value in node.outputs):
        return ()
    return op.gradient(node, *(_total(terms.pop(value)) if terms.get(value) else None for value in node.outputs))


def _total(terms: Sequence[Value]) -> Value:
    return terms[0] if len(terms) == 1 else Sum()(*terms)
