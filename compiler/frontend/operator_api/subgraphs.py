"""Calls the builders in an operator's subgraph slots."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from npulab.compiler.frontend.operator_api import inference
from npulab.compiler.frontend.operator_api.collect import collect
from npulab.compiler.frontend.operator_api.draft import BuilderScope, OperatorDraft, explained, running_scope
from npulab.compiler.frontend.operator_api.operator import Operator, Output, handle_of
from npulab.compiler.frontend.operator_api.signature import signature_of
from npulab.compiler.graph import Graph, Value
from npulab.compiler.ops.control import ControlFlow, While
from npulab.compiler.ops.storage import Input
from npulab.simulator.errors import InputError


def subgraph_fields(draft: OperatorDraft, inputs: Sequence[Value]) -> dict[str, Graph | tuple[Graph, ...]]:
    """The op's fields that hold graphs. Each builder is called once, and again only if the operator's inputs change."""
    kind = draft.signature.kind
    assert issubclass(kind, ControlFlow)
    passed = kind.passed_on(inputs)
    types = tuple(value.type for value in passed)
    constants = tuple(None if kind is While else value.weight for value in passed)  # a loop's values change each trip
    parent = f"{outer.path}/{draft.name}" if (outer := draft.scope) else draft.name
    built = dict(draft.subgraphs)

    def subgraph(slot: str, builder: Any) -> Graph:
        if slot not in built:
            with explained(f"its {slot}"):
                built[slot] = _build(builder, BuilderScope(f"{parent}/{slot}", types, constants))
        return built[slot]

    fields: dict[str, Graph | tuple[Graph, ...]] = {}
    for slot, given in draft.attributes.items():
        if isinstance(given, tuple):
            fields[slot] = tuple(subgraph(f"{slot}{number}", builder) for number, builder in enumerate(given))
        else:
            fields[slot] = subgraph(slot, given)
    draft.subgraphs = built
    return fields


def _build(builder: Graph | Callable[..., Any], scope: BuilderScope) -> Graph:
    body = builder if isinstance(builder, Graph) else _call(builder, scope)
    for value, constant in zip(body.inputs, scope.constants, strict=False):
        if value.weight and value.weight is not constant:
            raise InputError(
                f"{body.name!r} was built around another operator's constant; let the builder make it anew"
            )
    return replace(body, name=scope.path) if body.name == Graph.name else body


def _call(builder: Callable[..., Any], scope: BuilderScope) -> Graph:
    """A builder takes the subgraph's inputs and returns its outputs, or takes nothing and returns the whole graph."""
    signature = inspect.signature(builder)
    token = running_scope.set(scope)
    try:
        arguments = [_argument(scope, position) for position in range(len(scope.types))]
        # A default, as in `lambda k=k: ...`, binds a loop variable and is not meant to receive an input.
        takes_inputs = any(each.default is each.empty for each in signature.parameters.values())
        try:
            bound = signature.bind(*arguments if takes_inputs else ())
        except TypeError as error:
            raise InputError(f"its builder must take {len(arguments)} input(s), or none: {error}") from None
        result = builder(*bound.args)
        if isinstance(result, Graph):
            return result
        if not isinstance(result, Operator | Output | Mapping | list | tuple):
            raise InputError(f"its builder must return outputs or a graph, but returned {reprlib.repr(result)}")
        return collect(arguments, result, None)
    finally:
        running_scope.reset(token)


def _argument(scope: BuilderScope, position: int) -> Operator:
    draft = OperatorDraft(signature_of(Input), f"argument{position}")
    draft.attributes["type"], draft.constant = scope.types[position], scope.constants[position]
    inference.infer(draft)
    draft.keep()
    return handle_of(draft)
