"""Makes the open decisions so that the fewest conversions run.

Every conversion has ND on one side. So a tensor needs one for each blocked layout that some of its ends want and others
do not, and the total is a sum of cuts, one for each blocked layout. Where minimum cuts for two layouts overlap, each
stays minimum without the overlap. Taking one layout after another is therefore exact.
"""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from npulab.compiler.ops.conversions import Conversion
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.passes.layouts.cut import INSIDE, OUTSIDE, MinimumCuts
from npulab.compiler.passes.layouts.demands import Decision, Demands, End, is_constant
from npulab.simulator.errors import InputError
from npulab.simulator.program.layouts import keeps_bytes
from npulab.simulator.program.tensors import Layout

Chosen: TypeAlias = Mapping[Decision, Layout]
"""The decisions that are not for ND."""


def layout_of(end: End, chosen: Chosen) -> Layout:
    return chosen.get(end, Layout.ND) if isinstance(end, Decision) else end


def choose_layouts(demands: Demands) -> Chosen:
    chosen = dict(_for_constants(demands))
    for layout in demands.required:
        chosen |= dict.fromkeys(_best_in(layout, demands, chosen), layout)
    _require_ties(demands, chosen)
    return chosen


def _for_constants(demands: Demands) -> Iterator[tuple[Decision, Layout]]:
    """A constant is blocked for free where that is each reader's own choice. Otherwise it would be stored twice."""
    for value, ends in demands.at_readers.items():
        if not is_constant(value):
            continue
        own = [end for end in ends if isinstance(end, Decision) and len(end.operands) == 1]
        if len(own) == len(ends):
            shared = (layout for layout in own[0].blocked if all(decision.allows(layout) for decision in own))
            if layout := next(shared, None):
                yield from ((decision, layout) for decision in own)


def _best_in(layout: Layout, demands: Demands, taken: Chosen) -> list[Decision]:
    candidates = [decision for decision in demands.decisions if decision not in taken and decision.allows(layout)]
    vertices: dict[End, int] = {decision: number for number, decision in enumerate(candidates, start=2)}
    vertices[layout] = INSIDE

    def vertex(end: End) -> int:
        return vertices.get(end, OUTSIDE)

    nets = []
    for value, ends in demands.at_readers.items():
        net = {vertex(end) for end in (demands.at_producer(value), *ends)}
        if len(net) > 1 and not is_constant(value) and not keeps_bytes(value.type, layout):
            nets.append(net)
    rigid = [
        (vertex(demands.at_producer(reader.inputs[position])), vertex(demands.ends[reader][position]))
        for reader, position in demands.ties
    ]
    cuts = MinimumCuts(len(candidates) + 2, nets, rigid)

    # Among equal cuts a node follows its producer. What is itself a conversion has the last word, and prefers ND.
    leaders: dict[End, End] = {}
    for decision in candidates:
        producers = (demands.at_producer(value) for value in decision.inputs if not is_constant(value))
        producer = next(producers, Layout.ND)
        leader = leaders.get(producer, producer)
        if isinstance(decision.node.op, Conversion | Transpose):
            leaders[decision] = leader
        else:
            cuts.settle(vertex(decision), inside=cuts.is_inside(vertex(leader)))
    for postponed in leaders:
        cuts.settle(vertex(postponed), inside=False)
    return [decision for decision in candidates if cuts.is_inside(vertex(decision))]


def _require_ties(demands: Demands, chosen: Chosen) -> None:
    for reader, position in demands.ties:
        value = reader.inputs[position]
        held, wanted = (layout_of(end, chosen) for end in (demands.at_producer(value), demands.ends[reader][position]))
        if held != wanted:
            raise InputError(
                f"node {reader.name!r} ({reader.op.type_name}) needs {value.name!r} in place as {wanted}, but it lies "
                f"as {held}; ops that write one variable must take one layout, or use --disable-pass layouts"
            )
