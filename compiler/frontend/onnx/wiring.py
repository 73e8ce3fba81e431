"""Which nodes of an ONNX graph are needed, and in what order."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx

from npulab.compiler.graph.order import a_cycle, topological_order
from npulab.simulator.errors import InputError, some


def node_name(node: onnx.NodeProto) -> str:
    """A node with no name goes by its first output's."""
    return node.name or next(filter(None, node.output), node.op_type)


def domain_of(node: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def weight_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}


def own_names(graph: onnx.GraphProto) -> set[str]:
    """Inside the graph, they hide the same names of the graphs around it."""
    return weight_names(graph).union((value.name for value in graph.input), *(node.output for node in graph.node))


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def with_nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(inner for body in bodies(node) for inner in body.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, with those that its subgraphs take from outside."""
    return [*filter(None, node.input), *captured(node)]


def captured(node: onnx.NodeProto) -> list[str]:
    names = []
    for body in bodies(node):
        own = own_names(body)
        mentioned = [*(name for inner in body.node for name in reads(inner)), *(output.name for output in body.output)]
        names += [name for name in mentioned if name not in own]
    return names


def needed_nodes(
    graph: onnx.GraphProto, outputs: Collection[str], has_effect: Callable[[onnx.NodeProto], bool]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` or an effect needs, in the file's order wherever that is a topological one."""
    nodes = list(graph.node)
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, index) != index:
                raise InputError(
                    f"nodes {node_name(nodes[producer[name]])!r} and {node_name(node)!r} both give {name!r}"
                )
    predecessors = [{producer[name] for name in reads(node) if name in producer} for node in nodes]
    order = topological_order(predecessors)
    if len(order) < len(nodes):
        cycle = (repr(node_name(nodes[index])) for index in a_cycle(predecessors, order))
        raise InputError(f"the graph has a cycle through {some(cycle, ' -> ')}")
    needed = {producer[name] for name in outputs if name in producer}
    for index in reversed(order):
        if index in needed or has_effect(nodes[index]):
            needed |= {index, *predecessors[index]}
    return [nodes[index] for index in order if index in needed]
