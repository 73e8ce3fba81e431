"""Rules that each task must keep by itself: where its bytes may lie."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from npulab.profiling.checker.findings import Bytes, Finding
from npulab.profiling.checker.rows import Access, Rows
from npulab.simulator.trace import records
from npulab.simulator.units import round_up

ACCESS_ALIGNMENT = 32
BLOCK_ALIGNMENT = 512


def check_layout(rows: Rows) -> Iterator[Finding]:
    yield from _misplaced(rows)
    for row, accesses in rows.accesses_of.items():
        yield from _self_overlaps(rows, accesses)
        if rows.kind[row] == "collective":
            yield from _broken_group(rows, _without_counts(rows, row, _without_workspaces(rows, row, accesses)))


def _finding(rows: Rows, rule: str, access: Access, fault: str, mend: str) -> Finding:
    message = f"{rows.describe(access.row)} {access.action} at {access.bytes}, {fault}"
    return Finding(rule, message, mend, rows.sites(access.row), access.tensor, access.bytes, cause=(rule, access.bytes))


def _misplaced(rows: Rows) -> Iterator[Finding]:
    starts: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    regions: defaultdict[tuple[int, str], list[tuple[int, str]]] = defaultdict(list)
    for rank, pool, address, size, role in sorted(
        records(rows.trace.regions, "rank", "pool", "address", "size", "role")
    ):
        if size:
            starts[rank, pool].append(address)
            regions[rank, pool].append((address + size, role))
    for access in rows.accesses:
        if access.start % ACCESS_ALIGNMENT:
            yield _finding(
                rows, "misaligned", access, f"which is not a multiple of {ACCESS_ALIGNMENT}", "align its offset"
            )
        if rows.trace.regions is None:
            continue
        pool = rows.rank[access.row], access.pool
        index = bisect_right(starts[pool], access.start) - 1
        end, role = regions[pool][index] if index >= 0 else (access.start, "")
        if access.end > end:
            yield _finding(
                rows, "out of bounds", access, "outside the memory that was planned", "move it, or plan more"
            )
        elif access.write and role == "weights":
            yield _finding(rows, "write to weights", access, "among the weights", "write to a copy")


def _self_overlaps(rows: Rows, accesses: Sequence[Access]) -> Iterator[Finding]:
    """A write may overlap a read of its own task only if it is declared in-place, and another write never."""
    furthest: dict[bool, Access] = {}
    for access in sorted(accesses, key=lambda access: access.bytes):
        for other in furthest.values():
            if (access.write or other.write) and (shared := access.shared_with(other)) and not _in_place(access, other):
                write, beneath = (access, other) if access.write else (other, access)
                fault = f"over its own {'output' if beneath.write else 'input'} {beneath.tensor!r} at {shared}"
                yield _finding(
                    rows, "overlapping operands", write, fault, "keep them apart, or declare the task in-place"
                )
        known = furthest.get(access.write)
        if known is None or (access.pool, access.end) > (known.pool, known.end):
            furthest[access.write] = access


def _in_place(one: Access, other: Access) -> bool:
    """A trace that declares nothing is believed where the two cover the very same bytes."""
    write, read = (one, other) if one.write else (other, one)
    return not read.write and (write.bytes == read.bytes if write.in_place is None else write.in_place)


def _without_workspaces(rows: Rows, row: int, accesses: Sequence[Access]) -> Sequence[Access]:
    """A row's accesses without its workspaces: the writes at ports beyond the outputs, if it lists its operands."""
    inputs, outputs = (rows.table[side][row].as_py() or () for side in ("input_types", "output_types"))
    if not inputs and not outputs:
        return accesses
    return [access for access in accesses if not access.write or (access.port or 0) < len(outputs)]


def _without_counts(rows: Rows, row: int, accesses: Sequence[Access]) -> Sequence[Access]:
    """An uneven all-to-all transfers its first input. The others only say how much of it goes where."""
    if rows.table["op"][row].as_py() != "AllToAllV":
        return accesses
    return [access for access in accesses if access.write or not access.port]


def _broken_group(rows: Rows, accesses: Sequence[Access]) -> Iterator[Finding]:
    """Find a collective's inputs, or outputs, that are not adjacent and in order, as its one transfer needs."""
    if rows.trace.device is None:
        return
    overrun = rows.trace.device.memory.overrun_bytes
    for side in (False, True):
        parts = (access for access in accesses if access.write is side)
        for part, following in pairwise(sorted(parts, key=lambda part: (part.port or 0, part.start))):
            block = round_up(round_up(part.end - part.start, ACCESS_ALIGNMENT) + overrun, BLOCK_ALIGNMENT)
            if following.pool != part.pool or following.start != part.start + block:
                place = Bytes(part.pool, part.start + block, part.start + block + following.end - following.start)
                yield _finding(
                    rows, "broken group", following, f"not in the block after {part.tensor!r}", f"move it to {place}"
                )
                return
