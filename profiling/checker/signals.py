"""Waits that nothing releases, wait cycles, and signals that can be lost or stolen."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

from npulab.profiling.checker.findings import Finding
from npulab.profiling.checker.order import Order
from npulab.profiling.checker.rows import Rows
from npulab.simulator.errors import some
from npulab.simulator.trace.rows import RECORDS, SIGNALS, WAITS


def check_stalls(rows: Rows, order: Order) -> Iterator[Finding]:
    """Follow each stalled stream to the one that it waits for. Only where that ends, or loops, is there a cause."""
    blockers = _blockers(rows, order)
    visited: set[int] = set()
    for row in order.stalled:
        path: list[int] = []
        blocked: int | None = row
        while blocked is not None and blocked not in visited:
            visited.add(blocked)
            path.append(blocked)
            blocked = blockers[blocked]
        if blocked is None:
            yield _unreleased(rows, path[-1])
        elif blocked in path:
            yield _cycle(rows, path[path.index(blocked) :])


def _blockers(rows: Rows, order: Order) -> Mapping[int, int | None]:
    """For each stalled row, the stalled row that holds up the record or the peer that it needs."""
    stall_of = {rows.lane[row]: row for row in order.stalled}
    held_up: dict[Hashable, int] = {}
    for lane, stall in stall_of.items():
        for row in rows.lanes[lane][rows.position[stall] :]:
            if rows.kind[row] in RECORDS or row in rows.meeting:
                held_up.setdefault(rows.meeting.get(row, rows.sync_id[row]), stall)
    return {row: held_up.get(rows.meeting.get(row, rows.sync_id[row])) for row in order.stalled}


def _waiting(rows: Rows, row: int) -> str:
    if rows.group[row] is None:
        return f"{rows.where(row)} waits for {SIGNALS.get(rows.kind[row], rows.kind[row])} {rows.name[row]!r}"
    return f"{rows.where(row)} waits in {rows.name[row]!r} for ranks {some(rows.members[rows.group[row]])} to gather"


def _unreleased(rows: Rows, row: int) -> Finding:
    message = f"{_waiting(rows, row)} in step {rows.step[row]}, and nothing is left to release it"
    return Finding(
        "deadlock", message, f"record {rows.name[row]!r} once for each wait, or drop the wait", rows.sites(row)
    )


def _cycle(rows: Rows, cycle: Sequence[int]) -> Finding:
    links = some((_waiting(rows, row) for row in cycle), ", which needs what comes after this:\n    ")
    collective = any(rows.group[row] is not None for row in cycle)
    mend = (
        "enter the collectives in the same order on every rank"
        if collective
        else "move one of these waits after the record that it holds up"
    )
    return Finding(
        "deadlock", f"a wait cycle:\n    {links}, which needs what comes after the first", mend, rows.sites(*cycle)
    )


def check_reuse(rows: Rows, order: Order, *, endless: bool) -> Iterator[Finding]:
    """A sync id may be used again only where its last wait happens before its next record and its next wait."""
    taken_by = {record: wait for wait, record in order.released_by.items()}
    awaited = {rows.sync_id[row] for row, kind in enumerate(rows.kind) if kind in WAITS}
    uses: defaultdict[int | None, list[int]] = defaultdict(list)
    for row in order.sequence:
        # An event that nobody ever waits for may be recorded at will.
        if rows.kind[row] == "notify_record" or (rows.kind[row] == "event_record" and rows.sync_id[row] in awaited):
            uses[rows.sync_id[row]].append(row)
    for sync_id, records in uses.items():
        for record, again in pairwise(records):
            wait, next_wait = taken_by.get(record), taken_by.get(again)
            signal = f"{RECORDS[rows.kind[record]]} {sync_id}"
            if wait is None and order.stalled:
                continue  # its wait lies behind a stall, which is the cause
            is_spare = next_wait is None and rows.kind[again] == "event_record" and order.before(record, again)
            if is_spare and not endless:
                continue  # no wait counts on this record, so nothing is lost with it
            if wait is None or not order.before(wait, again):
                message = f"{rows.describe(again)} can record {signal} while {rows.describe(record)} has it set"
                mend = "wait for the first record before making the second, or give each its own id"
                yield Finding(
                    "lost signal", message, mend, rows.sites(record, again), cause=("reuse", rows.name[record])
                )
            elif next_wait is not None and not _before_start(rows, order, wait, next_wait):
                message = f"{rows.describe(next_wait)} can take the record of {signal} that {rows.describe(wait)} needs"
                mend = "order the two waits, or give each its own id"
                yield Finding(
                    "stolen signal", message, mend, rows.sites(wait, next_wait), cause=("reuse", rows.name[record])
                )


def _before_start(rows: Rows, order: Order, earlier: int, wait: int) -> bool:
    previous = rows.previous(wait)
    return previous is not None and (previous == earlier or order.before(earlier, previous))
