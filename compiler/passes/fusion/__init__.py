"""Passes that make fewer kernels of the same arithmetic."""

from collections.abc import Callable, Mapping

from npulab.compiler.graph import Graph
from npulab.compiler.options import BuildOptions

FUSIONS: Mapping[str, Callable[[Graph, BuildOptions], tuple[Graph, int]]] = {}
"""By name, in the order in which they run. Each gives the new graph, and how many places it changed."""
