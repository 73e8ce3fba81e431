"""The names that an ONNX graph's nodes read and give, and the order of those that are needed."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx

from npulab.compiler.frontend.traversal import acyclic_order
from npulab.simulator.errors import InputError


def node_name(node: onnx.NodeProto) -> str:
    """Return a node's name, or its first output's if it has none."""
    return node.name or next(filter(None, node.output), node.op_type)


def domain_of(node: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def weight_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}


def own_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names that a graph defines. Inside it, they hide the same names of the graphs around it."""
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
    """Return the names that a node reads, with those that its subgraphs take from outside."""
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
    """Return the nodes that `outputs` or an effect needs, in the file's order wherever that is a topological one."""
    nodes = list(graph.node)
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if (first := producer.setdefault(name, index)) != index:
                raise InputError(f"nodes {node_name(nodes[first])!r} and {node_name(node)!r} both give {name!r}")
    predecessors = [{producer[name] for name in reads(node) if name in producer} for node in nodes]
    order = acyclic_order(predecessors, lambda index: node_name(nodes[index]))
    needed = {producer[name] for name in outputs if name in producer}
    for index in reversed(order):
        if index in needed or has_effect(nodes[index]):
            needed |= {index, *predecessors[index]}
    return [nodes[index] for index in order if index in needed]
