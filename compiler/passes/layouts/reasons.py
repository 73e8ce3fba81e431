"""Why a tensor is wanted in a layout, in the user's names."""

from collections.abc import Mapping

from npulab.compiler.graph import Node, Value
from npulab.compiler.passes.layouts.choosing import Chosen, layout_of
from npulab.compiler.passes.layouts.demands import Decision, Demands
from npulab.simulator.program.tensors import Layout


def find_reasons(demands: Demands, chosen: Chosen) -> Mapping[tuple[Value, Layout], str]:
    """Why each value is read in each layout. A reader that would take any gives the reason of a later one."""
    firm = {(value, Layout.ND): f"output {name!r} is ND" for name, value in demands.graph.outputs.items()}
    loose: dict[tuple[Value, Layout], str] = {}
    for node in reversed(demands.graph.nodes):
        for value, demand in zip(node.inputs, demands.of_node[node], strict=False):
            layout = layout_of(demand, chosen)
            if not isinstance(demand, Decision):
                firm[value, layout] = f"{described(node)} takes {layout}"
            elif further := [firm[output, layout] for output in demand.outputs if (output, layout) in firm]:
                firm[value, layout] = further[0]
            else:
                loose[value, layout] = f"{described(node)} works in {layout}, which saves converting its other operands"
    return loose | firm


def described(node: Node) -> str:
    return f"{next(iter(node.origin.nodes), node.name)!r} ({node.op.type_name})"
