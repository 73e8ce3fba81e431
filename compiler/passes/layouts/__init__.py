"""Chooses each tensor's layout."""

from npulab.compiler.graph import Graph


def set_layouts(graph: Graph) -> Graph:
    return graph
