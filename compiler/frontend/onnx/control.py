"""ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from npulab.compiler.frontend.onnx.calls import Scope, known, lookup
from npulab.compiler.graph import DynamicError, Node, Value
from npulab.simulator.errors import InputError


class Imported(NamedTuple):
    values: Sequence[Value]
    effects: Sequence[Node]


ImportBody: TypeAlias = Callable[[onnx.GraphProto, Scope], Imported]
"""Imports a subgraph's nodes. The scope gives its inputs, and whatever it reads from outside."""


def import_control_flow(node: onnx.NodeProto, opset: int, scope: Scope, import_body: ImportBody) -> Imported:
    """An If whose condition is known is replaced by the branch that it takes."""
    branches = {attribute.name: attribute.g for attribute in node.attribute}
    if node.op_type != "If":
        raise DynamicError("loops and other subgraphs are not supported; export the model with them unrolled")
    if len(node.input) != 1 or branches.keys() != {"then_branch", "else_branch"}:
        raise InputError("it needs one condition, a then_branch and an else_branch")
    return import_body(branches["then_branch" if np.all(known(lookup(scope, node.input[0]))) else "else_branch"], scope)
