"""The work of each kernel, with what the `[kernels]` directives ask of it."""

from collections.abc import Iterable
from dataclasses import replace

from npulab.compiler.directives.kernels import KernelDirectives
from npulab.compiler.directives.section import assign
from npulab.compiler.graph import Node, Value
from npulab.compiler.ops.collectives import Communication
from npulab.compiler.ops.instructions import counted
from npulab.compiler.ops.steered import Steered
from npulab.compiler.ops.storage import Transfer
from npulab.simulator.program.tensors import TensorType
from npulab.simulator.program.work import Work


def kernel_work(nodes: Iterable[Node], directives: KernelDirectives) -> dict[Node, Work]:
    """The work of each of `nodes` that is a kernel."""
    works = {
        node: counted(node.op.work(_types(node.inputs), _types(node.outputs)))
        for node in nodes
        if not isinstance(node.op, Transfer | Communication | Steered)
    }
    names = {node: (node.name, *node.origin.nodes, node.op.type_name) for node in works}
    for node in assign(dict.fromkeys(directives.deterministic), names, "kernels.deterministic"):
        works[node] = replace(works[node], deterministic=True)
    for node in assign(dict.fromkeys(directives.blocking), names, "kernels.blocking"):
        works[node] = replace(works[node], blocking=True)
    return works


def _types(values: Iterable[Value]) -> tuple[TensorType, ...]:
    return tuple(value.type for value in values)
