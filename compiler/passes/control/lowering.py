"""Gives each body all that it reads as inputs, and makes what it changes the state of its node."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from npulab.compiler.graph import Graph, Node, ShapeError, UnsupportedError, Value, origin
from npulab.compiler.graph.nodes import current_origin
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.control import Argument, Case, If, While
from npulab.compiler.ops.logic import Cast
from npulab.compiler.ops.steered import Steered
from npulab.compiler.ops.storage import Copy, GetNext, Variable
from npulab.compiler.ops.training import Assign, Assignment
from npulab.compiler.passes.control.bodies import homes, with_parameters
from npulab.compiler.passes.control.switches import switches_to_ifs
from npulab.compiler.passes.rewrite import StandIn, rebuild
from npulab.simulator.program.tensors import is_float


def lower_control(graph: Graph) -> Graph:
    graph = switches_to_ifs(graph)
    return rebuild(graph, _Lowering().replace) if any(_is_control(node) for node in graph.nodes) else graph


def _is_control(node: Node) -> bool:
    return isinstance(node.op, If | Case | While)


class _Closed(NamedTuple):
    graph: Graph
    outer: Mapping[Node, Value]
    """What its inputs and variables stand for."""
    updated: Sequence[Value]


class _Lowering:
    def __init__(self) -> None:
        self._variables: dict[str, Value] = {}
        self._updates: dict[Node, Mapping[Value, Value]] = {}
        """For each node, the newest value of all that was updated by bodies which it follows."""

    def replace(self, node: Node, copy: Node) -> Node | StandIn:
        if isinstance(node.op, Variable) and not node.after:
            return self._variables.setdefault(node.op.name, copy.output).node
        newest = self._newest([*(value.node for value in node.inputs), *node.after])
        self._updates[node] = newest
        if not _is_control(node):
            return copy.with_inputs([newest.get(value, value) for value in copy.inputs], copy.after) if newest else copy
        assert isinstance(node.op, If | Case | While)
        lower = self._loop if isinstance(node.op, While) else self._branch
        made, results, updated = lower(copy, node.op.passed_on(copy.inputs), newest)
        self._updates[node] = {**newest, **dict(zip(updated, made.outputs, strict=False))}
        return StandIn(made, results)

    def _newest(self, earlier: Sequence[Node]) -> Mapping[Value, Value]:
        distinct = list({id(each): each for node in earlier if (each := self._updates.get(node))}.values())
        if len(distinct) == 1:
            return distinct[0]
        updates = (update for each in distinct for update in each.items())
        return dict(sorted(updates, key=lambda update: update[1].node.serial))

    def _closed(self, body: Graph, arguments: Sequence[Value]) -> _Closed:
        body = lower_control(body)
        if odd := next((node for node in body.nodes if isinstance(node.op, Communication | GetNext)), None):
            raise UnsupportedError(
                f"{odd.name!r} ({odd.op.type_name}) is inside a branch or loop, which other ranks and the host "
                "cannot follow; move it out"
            )
        passed = zip(body.inputs, arguments, strict=True)
        outer = {inner.node: given for inner, given in passed if not isinstance(inner.op, Argument)}
        for node in body.nodes:
            if isinstance(node.op, Variable):
                with origin(node.origin):
                    outer[node] = self._variables.setdefault(node.op.name, node.op())
        home, updates = homes(body), (node for node in body.nodes if isinstance(node.op, Assignment))
        changed = (home[node.inputs[at]].node for node in updates for at in node.op.overwrites(node))
        return _Closed(body, outer, [outer[node] for node in changed if node in outer])

    def _branch(
        self, node: Node, arguments: Sequence[Value], newest: Mapping[Value, Value]
    ) -> tuple[Node, Sequence[Value], Sequence[Value]]:
        slots = list(node.op.subgraphs)[:: -1 if isinstance(node.op, If) else 1]  # zero selects the first
        bodies = [self._closed(node.op.subgraphs[slot], arguments) for slot in slots]
        state = list(dict.fromkeys(value for body in bodies for value in body.updated))
        kind: Literal["If", "Case"] = "If" if isinstance(node.op, If) else "Case"
        made = _steered(kind, slots, bodies, state, newest, [_as_index(node.inputs[0])], node.after)
        return made, made.outputs[len(state) :], state

    def _loop(
        self, node: Node, arguments: Sequence[Value], newest: Mapping[Value, Value]
    ) -> tuple[Node, Sequence[Value], Sequence[Value]]:
        assert isinstance(node.op, While)
        home = homes(node.op.body)
        pairs = list(zip(node.op.body.inputs, node.op.body.outputs.values(), strict=True))
        carried = [at for at, (old, new) in enumerate(pairs) if home[new] is not old and old.type.size]
        values = list(arguments)
        if carried:  # the loop writes its values in place, and the first ones are not its own
            with origin(current_origin().derived("start")):
                copies = Copy().node(*(newest.get(values[at], values[at]) for at in carried)).outputs
            for at, copy in zip(carried, copies, strict=True):
                values[at] = copy
        (predicate,) = node.op.cond.outputs.values()
        cond = self._closed(replace(node.op.cond, outputs={"go on": _as_index(predicate)}), values)
        if cond.updated:
            raise ShapeError(f"the cond of {node.name!r} changes {cond.updated[0].name!r}; do that in its body")
        body = self._closed(_assigning(node.op.body, [pairs[at] for at in carried], home), values)
        state = list(dict.fromkeys(body.updated))
        names = dict(zip(values, node.origin.tensors, strict=False))
        with origin(replace(node.origin, tensors=tuple(names.get(value, "") for value in state))):
            made = _steered("While", ("cond", "body"), (cond, body), state, newest, (), node.after)
        final = dict(zip(state, made.outputs, strict=True))
        return made, [final.get(value) or newest.get(value, value) for value in values], state


def _assigning(body: Graph, carried: Sequence[tuple[Value, Value]], home: Mapping[Value, Value]) -> Graph:
    """`body`, storing each new value over the old one in place of giving it."""
    updated = {home[node.inputs[0]] for node in body.nodes if isinstance(node.op, Assignment) and node.inputs}
    olds, effects = {old for old, _ in carried}, list(body.effects)
    for old, new in carried:
        if old in updated:
            raise ShapeError(f"the body {body.name!r} updates {old.name!r} in place, so it must give that value back")
        with origin(current_origin().derived(f"carry {new.name}")):
            is_overwritten = home[new] in olds or home[new] in updated  # as when two values change places
            effects.append(Assign().node(old, Copy()(new) if is_overwritten else new))
    return replace(body, outputs={}, effects=tuple(effects))


def _as_index(selector: Value) -> Value:
    if not is_float(selector.dtype):
        return selector
    with origin(current_origin().derived("is not zero")):
        return Cast(np.dtype(bool))(selector)


def _steered(
    kind: Literal["If", "Case", "While"],
    slots: Sequence[str],
    bodies: Sequence[_Closed],
    state: Sequence[Value],
    newest: Mapping[Value, Value],
    selector: Sequence[Value],
    after: Sequence[Node],
) -> Node:
    parameters = []
    for body in bodies:
        needed = replace(body.graph, inputs=()).nodes
        parameters.append(list(dict.fromkeys([*state, *(body.outer[node] for node in needed if node in body.outer)])))
    position = {value: at for at, value in enumerate(dict.fromkeys(value for own in parameters for value in own))}
    graphs = (with_parameters(body.graph, body.outer, own) for body, own in zip(bodies, parameters, strict=True))
    feeds = (tuple(position[value] for value in own) for own in parameters)
    op = Steered(kind, tuple(slots), tuple(graphs), tuple(feeds), len(state))
    return op.node(*(newest.get(value, value) for value in (*position, *selector)), after=after)
