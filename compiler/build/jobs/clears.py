"""Gathers the clears of accumulators into one task for each pool and phase: fewer launches, for more memory."""

from collections import defaultdict
from collections.abc import Sequence

from npulab.compiler.build.jobs.aliases import find_aliases
from npulab.compiler.build.jobs.constraints import find_constraints
from npulab.compiler.build.jobs.directives import find_requests
from npulab.compiler.directives.memory import ClearPolicy, MemoryDirectives
from npulab.compiler.graph import Graph, Node, Origin, Value, origin
from npulab.compiler.ops.storage import Clear
from npulab.compiler.passes.rewrite import rebuild
from npulab.simulator.program.scope import Phase, Scope
from npulab.simulator.program.tasks import Pool


def gather_clears(graph: Graph, directives: MemoryDirectives) -> Graph:
    """A clear keeps its own task if it has to wait for something, or if it writes the caller's buffer."""
    clears = [node for node in graph.nodes if isinstance(node.op, Clear) and not node.after]
    if directives.clears is ClearPolicy.SEPARATE or len(clears) < 2:
        return graph
    constraints = find_constraints(graph, find_aliases(graph), find_requests(graph, directives))
    by_pool: defaultdict[tuple[Pool, Phase], list[Node]] = defaultdict(list)
    for node in clears:
        if node.output not in constraints.returned:
            by_pool[constraints.pool(node.output), node.phase].append(node)
    leaders = {nodes[0]: (pool, nodes) for (pool, _), nodes in by_pool.items() if len(nodes) > 1}
    cleared: dict[Node, Value] = {}

    def gather(node: Node, copy: Node) -> Node | Sequence[Value]:
        if node in leaders:
            pool, nodes = leaders[node]
            cleared.update(zip(nodes, _one_clear(nodes, f"clear {pool}").outputs, strict=True))
        return [cleared[node]] if node in cleared else copy

    return rebuild(graph, gather)


def _one_clear(nodes: Sequence[Node], name: str) -> Node:
    """A memset zeroes whatever its node gives."""
    users = dict.fromkeys(user for node in nodes for user in node.origin.nodes)
    with origin(
        Origin(name, tuple(node.output.name for node in nodes), tuple(users), scope=Scope(phase=nodes[0].phase))
    ):
        return Node(nodes[0].op, (), [node.output.type for node in nodes])
