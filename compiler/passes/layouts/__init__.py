"""Chooses each tensor's layout, so that the fewest conversions are left for run time."""

from npulab.compiler.graph import Graph
from npulab.compiler.passes.layouts.choosing import choose_layouts
from npulab.compiler.passes.layouts.converting import convert
from npulab.compiler.passes.layouts.demands import find_demands


def set_layouts(graph: Graph) -> Graph:
    """The graph with each kernel's operands in the layouts that it takes. The dtypes must be final."""
    demands = find_demands(graph)
    chosen = choose_layouts(demands)
    return convert(demands, chosen) if chosen or demands.required else graph
