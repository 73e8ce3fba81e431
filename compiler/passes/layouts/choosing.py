"""Makes the open decisions so that the fewest conversions run.

Every conversion has ND on one side. So a tensor needs one for each blocked layout on which its producer and readers
disagree, and the total is a sum of cuts, one for each blocked layout. Where minimum cuts for two layouts overlap, each
stays minimum without the overlap. Taking one layout after another is therefore exact.
"""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

from npulab.compiler.ops.conversions import Conversion
from npulab.compiler.ops.movement import Transpose
from npulab.compiler.passes.layouts.cut import INSIDE, OUTSIDE, MinimumCuts
from npulab.compiler.passes.layouts.demands import Decision, Demands, LayoutDemand, is_constant
from npulab.simulator.errors import InputError
from npulab.simulator.program.layouts import keeps_bytes
from npulab.simulator.program.tensors import Layout

Chosen: TypeAlias = Mapping[Decision, Layout]
"""The decisions that are not for ND."""


def layout_of(demand: LayoutDemand, chosen: Chosen) -> Layout:
    return chosen.get(demand, Layout.ND) if isinstance(demand, Decision) else demand


def choose_layouts(demands: Demands) -> Chosen:
    chosen = dict(_for_constants(demands))
    for layout in demands.required:
        chosen |= dict.fromkeys(_best_in(layout, demands, chosen), layout)
    _require_in_place(demands, chosen)
    return chosen


def _for_constants(demands: Demands) -> Iterator[tuple[Decision, Layout]]:
    """The decisions that block a constant for free. That needs every reader to agree, or it would be stored twice."""
    for value, wanted in demands.at_readers.items():
        if not is_constant(value):
            continue
        own = [demand for demand in wanted if isinstance(demand, Decision) and len(demand.operands) == 1]
        if len(own) == len(wanted):
            shared = (layout for layout in own[0].blocked if all(decision.allows(layout) for decision in own))
            if layout := next(shared, None):
                yield from ((decision, layout) for decision in own)


def _best_in(layout: Layout, demands: Demands, taken: Chosen) -> list[Decision]:
    """The open decisions that should take `layout`: the inside of a minimum cut."""
    candidates = [decision for decision in demands.decisions if decision not in taken and decision.allows(layout)]
    vertices: dict[LayoutDemand, int] = {decision: number for number, decision in enumerate(candidates, start=2)}
    vertices[layout] = INSIDE

    def vertex(demand: LayoutDemand) -> int:
        return vertices.get(demand, OUTSIDE)

    nets = []
    for value, wanted in demands.at_readers.items():
        net = {vertex(demand) for demand in (demands.at_producer(value), *wanted)}
        if len(net) > 1 and not is_constant(value) and not keeps_bytes(value.type, layout):
            nets.append(net)
    rigid = [(vertex(given), vertex(taken)) for given, taken in map(demands.across, demands.in_place)]
    cuts = MinimumCuts(len(candidates) + 2, nets, rigid)

    # Among equal cuts a node follows its producer. What is itself a conversion has the last word, and prefers ND.
    leaders: dict[LayoutDemand, LayoutDemand] = {}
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


def _require_in_place(demands: Demands, chosen: Chosen) -> None:
    for read in demands.in_place:
        held, wanted = (layout_of(demand, chosen) for demand in demands.across(read))
        if held != wanted:
            reader, value = read.reader, read.value
            raise InputError(
                f"node {reader.name!r} ({reader.op.type_name}) needs {value.name!r} in place as {wanted}, but it lies "
                f"as {held}; ops that write one variable must take one layout, or use --disable-pass layouts"
            )
