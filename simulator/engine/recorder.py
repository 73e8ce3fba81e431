"""Collects a trace. What is static about a row is declared once; running it adds only a step and two times."""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npulab.simulator.engine.chip import LoadedProgram
from npulab.simulator.engine.memory import Allocation
from npulab.simulator.errors import InputError
from npulab.simulator.program.tasks import Group, Operand
from npulab.simulator.program.tensors import Array
from npulab.simulator.trace import SCHEMAS, Trace

STEPS = -1
"""Stands for the counter of an operand that has none."""


class TaskRow(NamedTuple):
    rank: int
    stream: int
    kind: str
    name: str
    op: str | None = None
    engine: str | None = None
    sync_id: int | None = None
    log_id: int | None = None
    op_class: str | None = None
    cores: int | None = None
    nodes: tuple[str, ...] = ()
    group: int | None = None
    sequence: int | None = None
    signature: str | None = None
    input_types: tuple[str, ...] = ()
    output_types: tuple[str, ...] = ()
    solo_ns: int | None = None
    memory_ns: int | None = None
    link_ns: int | None = None


class RecordedAccess(NamedTuple):
    allocation: Allocation
    offset: int
    size: int
    tensor: str
    write: bool
    in_place: bool
    port: int
    version: int
    stride: int
    counter: int

    @classmethod
    def of(
        cls, loaded: LoadedProgram, operand: Operand, port: int = 0, write: bool = False, in_place: bool = False
    ) -> "RecordedAccess":
        place = loaded.allocations[operand.region], operand.offset, operand.type.nbytes
        counter = STEPS if operand.counter is None else operand.counter
        return cls(*place, operand.tensor, write, in_place, port, operand.version, operand.stride, counter)


class Recorder:
    def __init__(self) -> None:
        self._rows: list[TaskRow] = []
        self._accesses: list[RecordedAccess] = []
        self._first_access = [0]
        self._log = array("q")
        self._sync_ids: dict[Hashable, int] = {}
        self._groups: dict[Group, int] = {}
        self.label_rows: dict[tuple[int, int], int] = {}
        """By rank and label."""

    def sync_id(self, signal: Hashable) -> int:
        return self._sync_ids.setdefault(signal, len(self._sync_ids))

    def group_id(self, group: Group) -> int:
        return self._groups.setdefault(group, len(self._groups))

    def declare(self, row: TaskRow, accesses: Iterable[RecordedAccess] = ()) -> int:
        self._rows.append(row)
        self._accesses.extend(access for access in accesses if access.size)
        self._first_access.append(len(self._accesses))
        return len(self._rows) - 1

    def log(self, row: int, step: int, start: float, end: float) -> None:
        self._log.extend((row, step, int(start), int(end)))

    @property
    def end(self) -> int:
        """When the last task ended."""
        return self._log[-1] if self._log else 0

    def trace(self, programs: Sequence[LoadedProgram], stand_ins: Sequence[int] = ()) -> Trace:
        """Without `stand_ins`, the first of `programs` stands for any other rank that their groups hold."""
        rows, steps, starts, ends = np.array(self._log, np.int64).reshape(-1, 4).T
        ranks = [(loaded.chip.rank, loaded) for loaded in programs]
        simulated = {rank for rank, _ in ranks}
        mentioned = sorted(simulated.union(*self._groups))
        standing = list(enumerate(stand_ins)) or [(at, at if at in simulated else min(simulated)) for at in mentioned]
        regions = [
            (rank, region.pool.value, allocation.address, allocation.size, region.role.value, region.name)
            for rank, loaded in ranks
            for region, allocation in zip(loaded.program.regions, loaded.allocations, strict=True)
        ]
        preloaded = [
            (rank, home.pool.value, home.address + held.offset, held.type.nbytes, held.tensor)
            for rank, loaded in ranks
            for held in loaded.program.preloaded
            for home in [loaded.allocations[held.region]]
        ]
        with _refusing_overflow(len(rows)):
            tasks, accesses = self._task_table(rows, steps, starts, ends), self._access_table(rows, steps)
        return Trace(
            tasks=tasks,
            accesses=accesses,
            ranks=_table("ranks", standing),
            regions=_table("regions", regions),
            preloaded=_table("preloaded", preloaded),
            edges=_table("edges", [(rank, *edge) for rank, loaded in ranks for edge in loaded.program.edges]),
            groups=_table("groups", [(number, rank) for group, number in self._groups.items() for rank in group]),
            device=programs[0].chip.device,
        )

    def _task_table(self, rows: Array, steps: Array, starts: Array, ends: Array) -> pa.Table:
        schema = SCHEMAS["tasks"]
        static = _columns(TaskRow._fields, self._rows)
        columns = {name: pa.array(values, schema.field(name).type).take(rows) for name, values in static.items()}
        # Ranks meet on a fresh sync id in each step, since only the collective itself orders one use before the next.
        fresh = pc.is_valid(columns["group"]).to_numpy(zero_copy_only=False) * steps * len(self._sync_ids)
        columns["sync_id"] = pc.add(columns["sync_id"], fresh)
        columns |= {"task": np.arange(len(rows)), "step": steps, "start_ns": starts, "end_ns": ends}
        return pa.Table.from_pydict(columns, schema)

    def _access_table(self, rows: Array, steps: Array) -> pa.Table:
        schema = SCHEMAS["accesses"]
        first = np.array(self._first_access)
        counts = np.diff(first)[rows]
        tasks = np.repeat(np.arange(len(rows)), counts)
        picked = np.arange(counts.sum()) + np.repeat(first[rows] - (counts.cumsum() - counts), counts)
        static = _columns(RecordedAccess._fields, self._accesses)
        homes, offsets = static.pop("allocation"), static.pop("offset")
        static["pool"] = [home.pool.value for home in homes]
        static["address"] = [home.address + offset for home, offset in zip(homes, offsets, strict=True)]
        version, stride, counter = (
            np.array(static.pop(name), np.int64)[picked] for name in RecordedAccess._fields[-3:]
        )
        columns = {name: pa.array(values, schema.field(name).type).take(picked) for name, values in static.items()}
        versions = version + stride * self._counts(rows, steps, tasks, counter)
        versioned = pc.binary_join_element_wise(columns["tensor"], pa.array(versions).cast(pa.string()), "@")
        columns |= {"task": tasks, "tensor": pc.if_else(versions > 0, versioned, columns["tensor"])}
        return pa.Table.from_pydict(columns, schema)

    def _counts(self, rows: Array, steps: Array, tasks: Array, counters: Array) -> Array:
        """For an access of each of `tasks`: its step, or how often its counter's label has been passed, less one."""
        counts, counted = steps[tasks], np.flatnonzero(counters != STEPS)
        if counted.size:
            wanted = zip(rows[tasks[counted]].tolist(), counters[counted].tolist(), strict=True)
            labels = np.array([self.label_rows[self._rows[row].rank, label] for row, label in wanted]) * len(rows)
            passes = np.sort(rows * len(rows) + np.arange(len(rows)))
            counts[counted] = passes.searchsorted(labels + tasks[counted], "right") - passes.searchsorted(labels) - 1
        return counts


@contextmanager
def _refusing_overflow(tasks: int) -> Iterator[None]:
    """Arrow holds at most 2 GiB of text in one array, and its sorts and joins need a column as one."""
    try:
        yield
    except (pa.ArrowCapacityError, pa.ArrowInvalid) as error:
        if isinstance(error, pa.ArrowInvalid) and "overflow" not in str(error):
            raise
        raise InputError(
            f"the names in the run's {tasks:,} tasks pass the limit of 2 GiB in a column; run fewer steps or ranks"
        ) from None


def _columns(names: Sequence[str], rows: Sequence[tuple[Any, ...]]) -> dict[str, list[Any]]:
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _table(name: str, rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    return pa.Table.from_pydict(_columns(SCHEMAS[name].names, rows), SCHEMAS[name])
