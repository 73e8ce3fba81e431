"""Chooses each tensor's dtype."""

from collections.abc import Sequence

from npulab.compiler.graph import Graph
from npulab.compiler.options import Precision


def set_precision(graph: Graph, precision: Precision, keep: Sequence[str]) -> Graph:
    return graph
