"""Looks for a race by comparing every two accesses, as a judge of the checker on schedules too large to interleave."""

from collections import defaultdict, deque
from graphlib import TopologicalSorter

import numpy as np
import pyarrow.compute as pc

from npulab.simulator.trace.rows import task_rows


def has_race(trace, ranks, without):
    """Whether two tasks on one of `ranks` touch the same bytes in no order, but for its waits named `without`."""
    rows = list(task_rows(trace.tasks))
    meetings = {}
    # The members of a collective end together, so the first stands for all.
    node = {
        row.task: meetings.setdefault((row.step, row.group, row.sequence), row.task)
        if row.kind == "collective"
        else row.task
        for row in rows
    }
    ancestors = _ancestors(rows, node, lambda row: row.rank in ranks and row.name == without)
    for rank in ranks:
        own = trace.accesses.filter(pc.field("task").isin([row.task for row in rows if row.rank == rank]))
        for one, other in _conflicts(own):
            one, other = node[one], node[other]
            if not (ancestors[one] >> other & 1 or ancestors[other] >> one & 1):
                return True
    return False


def _ancestors(rows, node, is_dropped):
    """For each task, the bits of itself and of those that must end before it."""
    earlier, last, records = defaultdict(set), {}, defaultdict(deque)
    for row in rows:
        lane = row.rank, row.stream
        earlier[node[row.task]].update([last[lane]] if lane in last else [])
        last[lane] = node[row.task]
        if row.is_record and row.group is None:
            records[_signal(row)].append(row.task)
    for row in rows:
        if row.is_wait and row.group is None and records[_signal(row)]:
            record = records[_signal(row)].popleft()
            earlier[row.task].update([] if is_dropped(row) else [record])
    found = {}
    for task in TopologicalSorter(earlier).static_order():
        found[task] = 1 << task
        for before in earlier[task]:
            found[task] |= found[before]
    return found


def _signal(row):
    """An event's id is used again on other streams, but its record and its wait have one name."""
    return row.sync_id, row.kind.startswith("event") and row.name


def _conflicts(accesses):
    task, pool, start, size, write = (
        accesses[name].to_numpy() for name in ("task", "pool", "address", "size", "write")
    )
    for at in np.flatnonzero(write):
        overlaps = (pool == pool[at]) & (start < start[at] + size[at]) & (start[at] < start + size)
        yield from ((int(task[at]), other) for other in task[overlaps].tolist())
