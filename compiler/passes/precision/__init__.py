"""Chooses each tensor's dtype. Only float32 ever narrows, and the model's inputs and outputs keep theirs."""

from collections.abc import Sequence

from npulab.compiler.graph import Graph
from npulab.compiler.options import Precision
from npulab.compiler.passes.precision.casts import Retyped, retype
from npulab.compiler.passes.precision.choice import choose_narrow
from npulab.compiler.passes.precision.keeping import kept_nodes
from npulab.compiler.passes.precision.ports import NARROW_DTYPES
from npulab.compiler.passes.precision.quantised import quantisation_nodes


def set_precision(graph: Graph, precision: Precision, keep: Sequence[str]) -> Graph:
    if precision is Precision.KEEP and not keep:
        return graph
    return narrowed(graph, precision, keep).graph


def narrowed(graph: Graph, precision: Precision, keep: Sequence[str]) -> Retyped:
    """The graph in `precision`, and what became of each node."""
    kept = kept_nodes(graph, keep) | quantisation_nodes(graph)
    return retype(graph, choose_narrow(graph, precision, kept), NARROW_DTYPES[precision])
