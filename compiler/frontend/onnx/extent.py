"""How large and how deep a model would be with its functions inlined, found without inlining them."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx

from npulab.compiler.frontend.onnx.wiring import bodies
from npulab.compiler.limits import MAX_CALL_DEPTH, MAX_NESTING, MAX_NODES, require_within

_NESTED, _CALLS = "levels of branches and loops", "levels of function calls"


class _Extent(NamedTuple):
    nodes: int = 0
    nesting: int = 0
    calls: int = 0


def require_modest(model: onnx.ModelProto) -> None:
    require_within(len(model.graph.node), MAX_NODES, "nodes")  # before a walk over that many takes its time
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    known: dict[tuple[str, str, str], _Extent] = {}

    def extent(nodes: Iterable[onnx.NodeProto], nesting: int, calls: int) -> _Extent:
        require_within(nesting, MAX_NESTING, _NESTED)
        require_within(calls, MAX_CALL_DEPTH, _CALLS)
        parts = [_Extent()]
        for node in nodes:
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in known:
                    known[key] = _Extent()  # a function that calls itself is refused when it is inlined
                    known[key] = extent(functions[key].node, nesting, calls + 1)
                parts.append(known[key]._replace(calls=known[key].calls + 1))
            else:
                inner = (extent(body.node, nesting + 1, calls) for body in bodies(node))
                parts += [_Extent(1), *(each._replace(nesting=each.nesting + 1) for each in inner)]
        counts, nestings, depths = zip(*parts, strict=True)
        return _Extent(sum(counts), max(nestings), max(depths))

    whole = extent(model.graph.node, 0, 0)
    require_within(whole.nodes, MAX_NODES, "nodes")
    require_within(whole.nesting, MAX_NESTING, _NESTED)
    require_within(whole.calls, MAX_CALL_DEPTH, _CALLS)
