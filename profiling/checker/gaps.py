"""Pairs of tasks that should be ordered and are not, reduced to the few waits that would order them all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from npulab.profiling.checker.findings import Finding
from npulab.profiling.checker.order import Order
from npulab.profiling.checker.rows import Access, Rows

MAX_COMPARED = 200
"""The most mends that are compared pair by pair."""


class MissingOrder(NamedTuple):
    earlier: int
    later: int
    accesses: tuple[Access, ...]
    """The two that clash, or none for an edge that carries no bytes."""


def report_gaps(rows: Rows, order: Order, gaps: Sequence[MissingOrder]) -> Iterator[Finding]:
    def closes(mend: MissingOrder, gap: MissingOrder) -> bool:
        return (gap.earlier == mend.earlier or order.before(gap.earlier, mend.earlier)) and (
            gap.later == mend.later or order.before(mend.later, gap.later)
        )

    # Between two lanes, sorting finds the gaps that another closes. Across lanes, few are left to compare.
    counts: dict[MissingOrder, int] = {}
    last: dict[tuple[int, int], MissingOrder] = {}
    for gap in sorted(gaps, key=lambda gap: (rows.position[gap.later], -rows.position[gap.earlier], not gap.accesses)):
        lanes = rows.lane[gap.earlier], rows.lane[gap.later]
        if lanes not in last or not closes(last[lanes], gap):
            last[lanes] = gap
        counts[last[lanes]] = counts.get(last[lanes], 0) + 1
    for gap in list(counts) if len(counts) <= MAX_COMPARED else ():
        if mend := next((other for other in counts if other != gap and closes(other, gap)), None):
            counts[mend] += counts.pop(gap)
    for gap in sorted(counts, key=lambda gap: (rows.step[gap.later], rows.rank[gap.later], gap.later)):
        yield replace(_finding(rows, order, gap), count=counts[gap])


def _finding(rows: Rows, order: Order, gap: MissingOrder) -> Finding:
    earlier, later, sites = rows.describe(gap.earlier), rows.describe(gap.later), rows.sites(gap.earlier, gap.later)
    first, second = rows.name[gap.earlier], rows.name[gap.later]
    reversed_ = order.before(gap.later, gap.earlier)
    mend = f"move {first!r} ahead of {second!r}" if reversed_ else f"a wait for {first!r} before {second!r}"
    cause = "gap", first, second
    if not gap.accesses:
        return Finding(
            "unordered edge", f"{later} must follow {earlier}, but nothing makes it", mend, sites, cause=cause
        )
    one, other = gap.accesses
    shared = one.shared_with(other)
    if reversed_:
        message = f"{later} reads {other.tensor!r} from {shared} before {earlier} writes it"
        return Finding("unwritten read", message, mend, sites, other.tensor, shared, cause=cause)
    message = f"{earlier} {one.action} and {later} {other.action} at {shared}, in either order"
    if one.tensor != other.tensor:
        mend += f", or keep {one.tensor!r} and {other.tensor!r} apart in memory"
    return Finding("race", message, mend, sites, one.tensor, shared, cause=cause)
