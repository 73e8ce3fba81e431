"""Ranks must enter the same collectives, agree on each, and know in which order they come."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise

from npulab.profiling.checker.findings import Finding
from npulab.profiling.checker.order import Order
from npulab.profiling.checker.rows import Rows
from npulab.simulator.errors import some


def check_collectives(rows: Rows, order: Order) -> Iterator[Finding]:
    """Find collectives that ranks disagree on. A group's first mismatch is the cause of all its later ones."""
    meetings: defaultdict[Hashable, list[int]] = defaultdict(list)
    for row, meeting in rows.meeting.items():
        meetings[meeting].append(row)
    for entered in meetings.values():
        if finding := _mismatch(rows, entered):
            yield finding
    by_member: defaultdict[Hashable, list[int]] = defaultdict(list)
    for row in filter(rows.meeting.__contains__, order.sequence):
        by_member[rows.rank[row], rows.group[row]].append(row)
    for first, second in (pair for entered in by_member.values() for pair in pairwise(entered)):
        if not order.before(first, second):
            message = (
                f"{rows.describe(first)} and {rows.describe(second)} share a group, and either may be entered first"
            )
            mend = f"a wait for {rows.name[first]!r} before {rows.name[second]!r}"
            yield Finding("unordered collectives", message, mend, rows.sites(first, second))


def _mismatch(rows: Rows, entered: Sequence[int]) -> Finding | None:
    first = entered[0]
    members, present = rows.members[rows.group[first]], [rows.rank[row] for row in entered]
    cause = "mismatch", rows.group[first]
    views: defaultdict[str, list[int]] = defaultdict(list)
    for row in entered if len(entered) > 1 else ():
        views[_view(rows, row)].append(row)
    if len(views) > 1:
        told = (
            f"{_ranks(rows.rank[row] for row in same)} in {rows.name[same[0]]!r} ({view})"
            for view, same in views.items()
        )
        message = f"the ranks disagree, and so wait for each other for ever: {some(told, ', but ')}"
        mend = "give the collective one kind, dtype and size on every rank, and skip none before it"
        return Finding(
            "mismatched collective", message, mend, rows.sites(*(same[0] for same in views.values())), cause=cause
        )
    if sorted(present) != sorted(members):
        waiting, absent, everyone = (
            _ranks(rows.stood_for(rows.group[first], ranks))
            for ranks in (present, set(members) - set(present), members)
        )
        message = f"{waiting} will wait for ever in {rows.name[first]!r}, which is skipped by {absent}"
        mend = f"enter the same collectives on all of {everyone}"
        return Finding("mismatched collective", message, mend, rows.sites(first), cause=cause)
    return None


def _view(rows: Rows, row: int) -> str:
    """What a rank takes the collective to be."""
    accesses = rows.accesses_of.get(row, ())
    moved = max(sum(access.end - access.start for access in accesses if access.write is side) for side in (False, True))
    return ", ".join(filter(None, (rows.table["signature"][row].as_py(), f"{moved:,} bytes")))


def _ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) != 1)} {some(listed)}"
