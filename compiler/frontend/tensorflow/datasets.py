"""Fuses the dataset and iterator ops into one function, which the host runs to feed the device's queue."""

from collections.abc import Mapping, Sequence
from typing import Any

from npulab.compiler.frontend.tensorflow.host_ops import graph_of
from npulab.compiler.frontend.tensorflow.nodes import NodeDef, Nodes, Ref
from npulab.compiler.frontend.tensorflow.protos import dims_of, dtype_of
from npulab.compiler.frontend.tensorflow.tensors import Tensor
from npulab.compiler.tensorflow_parts import Pipeline, TensorFlowSubgraph
from npulab.simulator.errors import InputError

GET_NEXT = ("IteratorGetNext", "IteratorGetNextSync")
_SHAREABLE = ("AnonymousIterator", "AnonymousIteratorV2", "AnonymousIteratorV3")


def gives_handle(node: NodeDef) -> bool:
    """Whether a node gives a dataset or an iterator. A one-shot iterator leaves such nodes unread in the graph."""
    return ("Dataset" in node.op or "Iterator" in node.op) and node.op not in GET_NEXT


def batch_of(node: NodeDef) -> dict[Ref, Tensor]:
    dtypes, shapes = node.listed("output_types", "type", "dtypes"), node.listed("output_shapes", "shape", "shapes")
    if len(dtypes) != len(shapes):
        raise InputError(f"it has {len(dtypes)} output_types, but {len(shapes)} output_shapes")
    pairs = enumerate(zip(dtypes, shapes, strict=True))
    return {Ref(node.name, port): Tensor(dtype_of(dtype), dims_of(shape)) for port, (dtype, shape) in pairs}


def cluster_name(get_nexts: Sequence[NodeDef]) -> str:
    """Return the pipeline's name, which is its first iterator's."""
    return next((ref.node for ref in get_nexts[0].inputs), get_nexts[0].name)


def _has_state(op: str) -> bool:
    """Whether an op follows all that its function did before, as a batch does an initializer that must run once."""
    return "Iterator" in op or op in ("Assert", "If")


def pipeline_of(
    nodes: Nodes, get_nexts: Sequence[NodeDef], taken: Sequence[Ref], functions: Mapping[str, Any]
) -> Pipeline:
    iterators = {ref.node for node in get_nexts for ref in node.inputs}
    initializers = {
        node.inputs[-1].node: node
        for node in reversed(list(nodes.values()))
        if node.op == "MakeIterator" and node.inputs and node.inputs[-1].node in iterators
    }
    members = {node.name: node for node in (*get_nexts, *initializers.values())}
    pending = list(members.values())
    while pending:
        if (node := pending.pop()).op == "Placeholder":
            raise InputError(f"the input pipeline reads the placeholder {node.name!r}; it must hold all that it needs")
        read = [ref.node for ref in node.inputs] if _has_state(node.op) else node.earlier
        fresh = {name: nodes[name] for name in read if name not in members}
        members |= fresh
        pending += fresh.values()
    graph = graph_of(members.values(), functions)
    for proto in graph.node:
        if _has_state(proto.op):
            proto.input[:] = [name for name in proto.input if not name.startswith("^")]
        if proto.op in _SHAREABLE:
            proto.op, proto.attr["shared_name"].s, proto.attr["container"].s = "IteratorV2", proto.name.encode(), b""
    fetches = tuple(f"{ref.node}:{ref.port}" for ref in taken)
    targets = tuple(node.name for node in initializers.values())
    subgraph = TensorFlowSubgraph(graph.SerializeToString(deterministic=True), (), fetches, targets)
    return Pipeline(cluster_name(get_nexts), tuple(map(str, taken)), subgraph.as_text())
