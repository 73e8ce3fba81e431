"""Runs the forward and backward passes once for each micro-batch, in a device loop, and adds up their gradients.

The loop's body is compiled once, however many trips it makes. Where gradients are reduced, the last micro-batch comes
after the loop, so that their buckets can leave while its backward pass goes on.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from npulab.compiler.graph import Graph, Node, Origin, Value, Weight, origin
from npulab.compiler.graph.scopes import parameter_scope
from npulab.compiler.ops.arithmetic import add
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.control import While
from npulab.compiler.ops.indexing import Gather
from npulab.compiler.ops.logic import Less
from npulab.compiler.ops.storage import GradientBuffer, Variable, constant, named_input, scalar
from npulab.compiler.ops.training import Accumulate, Assignment
from npulab.compiler.passes.control.bodies import homes
from npulab.compiler.passes.rewrite import rebuild
from npulab.compiler.training.gradients import Differentiated
from npulab.compiler.training.losses import LOSS
from npulab.compiler.training.options import TrainingOptions
from npulab.compiler.training.trainable import MicroBatches
from npulab.simulator.errors import InputError
from npulab.simulator.program.scope import Phase, Scope
from npulab.simulator.program.tensors import TensorType

LOOP = "micro-batches"
TURN = "micro-batch"
"""The number of the micro-batch that is running."""
_MEAN_LOSS = f"{LOOP}/{LOSS}"


class _Loop(While, abstract=True):
    """A loop that gives back the variables that it takes, updated in place."""


class _Total(NamedTuple):
    """A buffer in which one value of each micro-batch is added up."""

    name: str
    term: Value
    type: TensorType
    scale: float
    scope: Scope


def accumulate_gradients(
    first: Differentiated, micro_batches: MicroBatches, options: TrainingOptions
) -> Differentiated:
    """From the graph of one micro-batch, that of all: with their mean loss, and each parameter's unscaled total."""
    one, gradients = first.graph, first.gradients
    if odd := next((node for node in one.nodes if isinstance(node.op, Communication)), None):
        raise InputError(
            f"the batch makes {micro_batches.turns} micro-batches, but a model that exchanges data itself cannot have "
            f"them, as {odd.name!r} ({odd.op.type_name}) does; give each rank its whole share at once"
        )
    totals = [
        _Total(
            _buffer(name),
            grad,
            options.summed_as(grad.type),
            options.early_scale or 1,
            parameter_scope(name).in_phase(Phase.BACKWARD),
        )
        for name, grad in gradients.items()
    ]
    totals += [_Total(_MEAN_LOSS, loss, loss.type, micro_batches.turns, Scope()) for loss in one.outputs.values()]
    is_reduced = any(first.holdings[name].sums for name in gradients)
    step = _repeated(_adding_up(one, totals), micro_batches, last_apart=is_reduced)
    latest = latest_values(step)
    outputs = dict.fromkeys(one.outputs, latest[_MEAN_LOSS])
    return replace(
        first, graph=replace(step, outputs=outputs), gradients={name: latest[_buffer(name)] for name in gradients}
    )


def latest_values(step: Graph) -> dict[str, Value]:
    """Each variable by name, as the graph leaves it."""
    names = {node.output: node.op.name for node in step.nodes if isinstance(node.op, Variable)}
    for node in step.nodes:
        if isinstance(node.op, Assignment | _Loop):
            names |= {new: names[old] for old, new in zip(node.inputs, node.outputs, strict=False) if old in names}
    return {name: value for value, name in names.items()}


def _buffer(parameter: str) -> str:
    return f"gradient/{parameter}"


def _adding_up(one: Graph, totals: Sequence[_Total]) -> Graph:
    """`one` with no outputs, and with its turn as a first input. Each term is added as soon as it is made."""
    turn, additions = named_input(TURN, TensorType(np.dtype(np.int32), ())), []
    made_by: defaultdict[Node, list[_Total]] = defaultdict(list)
    for total in totals:
        made_by[total.term.node].append(total)

    def add_terms(node: Node, copy: Node) -> Node:
        for name, term, type, scale, scope in made_by.get(node, ()):
            with origin(Origin(name, (name,), scope=scope)):
                buffer = GradientBuffer(Weight.filled(type, 0), name)()
                additions.append(Accumulate(scale).node(buffer, copy.outputs[term.index], turn))
        return copy

    copied = rebuild(replace(one, outputs={total.name: total.term for total in totals}), add_terms)
    return Graph((turn, *copied.inputs), {}, (*copied.effects, *additions), one.name)


@dataclass(frozen=True)
class _Turn:
    """One micro-batch's graph, as a function of the loop's values: the turn, the share and the changed variables."""

    graph: Graph
    stacked: Sequence[Value]
    changed: Sequence[Value]

    def effects_on(self, values: Sequence[Value]) -> tuple[Node, ...]:
        given = {node.output: node.output for node in self.graph.nodes if isinstance(node.op, Variable)}
        given.update(zip((*self.graph.inputs, *self.changed), values, strict=True))
        for value in self.stacked:
            with origin(Origin(f"{value.name}/{TURN}", (f"{value.name}/{TURN}",))):
                given[value] = Gather()(given[value], values[0])
        sources = {old.node: [new] for old, new in given.items()}
        return rebuild(self.graph, lambda node, copy: sources.get(node, copy)).effects


def _repeated(one: Graph, micro_batches: MicroBatches, *, last_apart: bool) -> Graph:
    stacked = [value for value in one.inputs[1:] if value.name in micro_batches.stacked]
    turn = _Turn(one, stacked, _changed_variables(one))
    types = {each: each.type.with_shape((micro_batches.turns, *each.shape)) for each in stacked}
    share = [named_input(each.name, types.get(each, each.type)) for each in one.inputs[1:]]
    with origin(Origin(TURN, (TURN,))):
        start = [constant(0, np.int32), *share, *turn.changed]
    tested, taken = (tuple(named_input(value.name, value.type) for value in start) for _ in range(2))
    effects = turn.effects_on(taken)
    with origin(Origin("next")):
        goes_on = Less()(tested[0], scalar(micro_batches.turns - last_apart, tested[0]))
        following = add(taken[0], scalar(1, taken[0])), *taken[1:]
    cond = Graph(tested, {"go on": goes_on}, name=f"{LOOP} left")
    body = Graph(taken, {str(position): value for position, value in enumerate(following)}, effects, TURN)
    with origin(Origin(LOOP, (TURN,))):
        loop = _Loop(cond, body).node(*start)
    held = [node for node in one.nodes if isinstance(node.op, Variable)]
    return Graph(tuple(share), {}, (*held, loop, *(turn.effects_on(loop.outputs) if last_apart else ())), one.name)


def _changed_variables(graph: Graph) -> list[Value]:
    home, assignments = homes(graph), (node for node in graph.nodes if isinstance(node.op, Assignment))
    written = (home[node.inputs[position]] for node in assignments for position in node.op.overwrites(node))
    return [value for value in dict.fromkeys(written) if isinstance(value.op, Variable)]
