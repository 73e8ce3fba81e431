"""Races, and reads that are ordered but find the wrong bytes."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from npulab.profiling.checker.findings import Bytes, Finding
from npulab.profiling.checker.gaps import MissingOrder, report_gaps
from npulab.profiling.checker.order import Order, derive_order
from npulab.profiling.checker.rows import IDLE, Access, Rows
from npulab.profiling.checker.shadow import Shadow
from npulab.simulator.trace import records

LOADED = -1
"""The row of a write that was done before the first task."""


class WrongRead(NamedTuple):
    read: Access
    found: Access | None
    where: Bytes


def check_hazards(rows: Rows, order: Order) -> Iterator[Finding]:
    """A missing wait upsets all that follows, so those are found first and the rest is judged as if they were there."""
    writers = _writers(rows)
    gaps = [*_unordered_data(rows, order, writers), *_unordered_edges(rows, order)]
    yield from report_gaps(rows, order, gaps)
    if gaps:
        assumed: defaultdict[int, list[int]] = defaultdict(list)
        for gap in gaps:
            if not order.before(gap.later, gap.earlier):
                assumed[gap.later].append(gap.earlier)
        order = derive_order(rows, assumed)
    races, wrong_reads = _replay(rows, order, writers)
    yield from report_gaps(rows, order, races)
    explained = {gap.later for gap in gaps} | {each.row for race in races for each in race.accesses if not each.write}
    racing = {frozenset(access.tensor for access in race.accesses) for race in races}
    for read, found, where in wrong_reads:
        if read.row not in explained and not (found and frozenset((read.tensor, found.tensor)) in racing):
            yield _wrong_read(rows, read, found, where, writers.get(_key(rows, read), ()))


def _key(rows: Rows, access: Access) -> Hashable:
    return rows.rank[access.row], access.pool, access.tensor


def _writers(rows: Rows) -> Mapping[Hashable, list[Access]]:
    writers: defaultdict[Hashable, list[Access]] = defaultdict(list)
    for access in rows.accesses:
        if access.write:
            writers[_key(rows, access)].append(access)
    return dict(writers)


def _unordered_data(rows: Rows, order: Order, writers: Mapping[Hashable, Sequence[Access]]) -> Iterator[MissingOrder]:
    """Reads that are not ordered after the one write of their tensor."""
    for read in rows.accesses:
        if not read.write and len(writes := writers.get(_key(rows, read), ())) == 1:
            (write,) = writes
            unordered = not order.before(write.row, read.row) and write.row != read.row
            if unordered and order.ran(write.row) and order.ran(read.row) and write.shared_with(read):
                yield MissingOrder(write.row, read.row, (write, read))


def _unordered_edges(rows: Rows, order: Order) -> Iterator[MissingOrder]:
    steps: defaultdict[tuple[int, str], dict[int, int]] = defaultdict(dict)
    for row in order.sequence:
        if rows.kind[row] not in IDLE and rows.stream[row] >= 0:
            steps[rows.rank[row], rows.name[row]][rows.step[row]] = row
    for rank, before, after in records(rows.trace.edges, "rank", "before", "after"):
        earlier = steps[rank, before]
        for step, later in steps[rank, after].items():
            if step in earlier and not order.before(earlier[step], later):
                yield MissingOrder(earlier[step], later, ())


def _replay(
    rows: Rows, order: Order, writers: Mapping[Hashable, Sequence[Access]]
) -> tuple[list[MissingOrder], list[WrongRead]]:
    """Go through the accesses in one possible order. If no two clash, every other order gives the same."""
    shadows: defaultdict[tuple[int, str], Shadow] = defaultdict(Shadow)
    for rank, loaded in _preloaded(rows, writers):
        shadows[rank, loaded.pool].overwrite(loaded)
    races: list[MissingOrder] = []
    wrong_reads: list[WrongRead] = []

    def clashes(earlier: Access | None, later: Access) -> bool:
        if earlier is None or earlier.row in (LOADED, later.row) or order.before(earlier.row, later.row):
            return False
        first, second = sorted((earlier, later), key=lambda access: _likely_time(rows, access.row))
        races.append(MissingOrder(first.row, second.row, (first, second)))
        return True

    for row in order.sequence:
        accesses, rank, lane = rows.accesses_of.get(row, ()), rows.rank[row], rows.lane[row]
        for read in accesses:
            for cell in () if read.write else shadows[rank, read.pool].cells(read):
                if not clashes(cell.write, read) and (cell.write is None or cell.write.tensor != read.tensor):
                    wrong_reads.append(WrongRead(read, cell.write, Bytes(read.pool, cell.start, cell.end)))
                cell.reads[lane] = read
        for write in accesses:
            for cell in shadows[rank, write.pool].overwrite(write) if write.write else ():
                for earlier in (cell.write, *cell.reads.values()):
                    clashes(earlier, write)
    return races, wrong_reads


def _likely_time(rows: Rows, row: int) -> tuple[int, int]:
    """A row's likely time, which decides only which of two racing tasks a mend should put first."""
    return rows.step[row], rows.table["start_ns"][row].as_py() or 0


def _preloaded(rows: Rows, writers: Mapping[Hashable, Sequence[Access]]) -> Iterator[tuple[int, Access]]:
    """The writes of preloaded tensors, with their ranks. A trace that lists none preloads what no task writes."""
    if rows.trace.preloaded is None:
        unwritten = (read for read in rows.accesses if _key(rows, read) not in writers)
        yield from ((rows.rank[read.row], read._replace(row=LOADED)) for read in unwritten)
    for rank, pool, address, size, tensor in records(rows.trace.preloaded, "rank", "pool", "address", "size", "tensor"):
        if size > 0:
            yield rank, Access(LOADED, pool, address, address + size, True, tensor)


def _wrong_read(rows: Rows, read: Access, found: Access | None, where: Bytes, writes: Sequence[Access]) -> Finding:
    reader, name = rows.describe(read.row), rows.name[read.row]
    culprits = rows.sites(read.row, *([found.row] if found and found.row != LOADED else []))
    accumulates = any(
        write.write and write.in_place and write.shared_with(read) for write in rows.accesses_of[read.row]
    )
    if accumulates and not writes and read.tensor not in rows.preloaded_tensors:
        message = f"{reader} adds into {read.tensor!r} at {where}, which nothing clears"
        return Finding(
            "uncleared accumulator",
            message,
            f"a memset of those bytes before {name!r}",
            culprits[:1],
            read.tensor,
            where,
        )
    # In each step a tensor has another name, but the same writer. One that is loaded or updated keeps its place.
    is_fresh = writes and not writes[0].in_place
    cause = "wrong read", (rows.name[writes[0].row], writes[0].port) if is_fresh else read.bytes
    if found is None:
        message = f"{reader} reads {read.tensor!r} from {where}, which nothing has written"
        return Finding(
            "unwritten read",
            message,
            f"write all of {read.tensor!r} there before {name!r}",
            culprits,
            read.tensor,
            where,
            cause=cause,
        )
    source = "was loaded" if found.row == LOADED else f"{rows.describe(found.row)} wrote"
    message = f"{reader} reads {read.tensor!r} from {where}, but finds {found.tensor!r}, which {source} there"
    mend = f"keep {found.tensor!r} and {read.tensor!r} apart in memory"
    return Finding("overwritten read", message, mend, culprits, read.tensor, where, cause=cause)
