"""Prepares a loaded program's tasks once, so that each step only runs them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import TypeAlias, assert_never

from npulab.simulator.engine.chip import LoadedProgram
from npulab.simulator.engine.collectives import signature
from npulab.simulator.engine.conditions import Conditions
from npulab.simulator.engine.memory import Allocation
from npulab.simulator.engine.recorder import RecordedAccess, Recorder, TaskRow
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.cost import copy_demand, host_copy_demand, kernel_demand
from npulab.simulator.hardware.device import Device
from npulab.simulator.hardware.links import collective_demand
from npulab.simulator.program import tasks as t
from npulab.simulator.program.tasks import Pool
from npulab.simulator.program.tensors import Array
from npulab.simulator.program.work import MEMORY, Demand

Compute: TypeAlias = Callable[[Sequence[Array], int], Sequence[Array]]
"""A kernel's arithmetic: its results, from its operands and the step."""


_type_name = lru_cache(4096)(str)


@dataclass(frozen=True, slots=True)
class Site:
    """A task in its place on a rank's stream."""

    task: t.Task
    row: int
    demand: Demand | None = None
    group: t.Group = ()
    sequence: int = 0
    meeting_rows: tuple[int, ...] = ()
    """For a collective, the rows of the notify that tells its peers that it has come, and of the wait for theirs."""


class Sites:
    def __init__(self, loaded: LoadedProgram, recorder: Recorder, conditions: Conditions) -> None:
        self._loaded = loaded
        self._rank = loaded.chip.rank
        self._device = loaded.chip.device
        self._recorder = recorder
        self._conditions = conditions
        self._entered: Counter[t.Group] = Counter()
        self._sequences = _sequences(loaded.program, self._rank)
        self._kernel_demand = lru_cache(None)(lambda work: kernel_demand(work, self._device))
        program = loaded.program
        self._launched = already_launched(program.streams)
        self.feed = [self.prepare(t.HOST_STREAM, task) for task in program.feed]
        self.streams = [[self.prepare(stream, task) for task in tasks] for stream, tasks in enumerate(program.streams)]
        self.collect = [self.prepare(t.HOST_STREAM, task) for task in program.collect]
        self.wakings = {
            stream: recorder.declare(self._activation_row(stream, "notify_wait", stream)) for stream in program.dormant
        }

    def prepare(self, stream: int, task: t.Task) -> Site:
        if isinstance(task, t.CollectiveTask):
            return self._prepare_collective(stream, task)
        if isinstance(task, t.DataTask):
            demand = self._demand(task)
            return Site(task, self._declare(self._data_row(stream, task, demand), task), demand)
        row = self._declare(self._control_row(stream, task), task)
        if isinstance(task, t.Label):
            self._recorder.label_rows[self._rank, task.label] = row
        return Site(task, row)

    def _demand(self, task: t.Kernel | t.CopyTask | t.Memset) -> Demand:
        if isinstance(task, t.Kernel):
            demand = self._kernel_demand(task.work)
            return without_launch(demand, self._device) if task.name in self._launched else demand
        return _transfer_demand(task, self._loaded.allocations, self._device)

    def _prepare_collective(self, stream: int, task: t.CollectiveTask) -> Site:
        rank, recorder = self._rank, self._recorder
        group = _own_group(task, rank)
        if group is None:
            raise InputError(f"rank {rank} runs {task.name!r}, but is in none of its groups {list(task.groups)}")
        if task.exchange is t.Exchange.SEND and (rank == group[0]) != bool(task.reads):
            raise InputError(
                f"rank {rank} cannot run {task.op} {task.name!r}, which goes from rank {group[0]} to {group[1]}"
            )
        # One that the host queues by itself is not the program's, and comes after all that went before.
        number, sequence = recorder.group_id(group), next(self._sequences, self._entered[group])
        self._entered[group] += 1
        demand = collective_demand(
            task.exchange, task.payload.nbytes, group, rank, self._device, self._conditions.slow_links
        )
        row = self._data_row(stream, task, demand)._replace(group=number, sequence=sequence, signature=signature(task))
        handshake = TaskRow(rank, stream, "", task.name, group=number, sequence=sequence)
        meeting_rows = tuple(
            recorder.declare(handshake._replace(kind=kind, sync_id=recorder.sync_id((number, sequence, sender))))
            for kind, sender in (("notify_record", rank), ("notify_wait", group[group.index(rank) - 1]))
        )
        return Site(task, self._declare(row, task), demand, group, sequence, meeting_rows)

    def _data_row(
        self, stream: int, task: t.Kernel | t.CopyTask | t.Memset | t.CollectiveTask, demand: Demand
    ) -> TaskRow:
        op_class = task.work.op_class.value if isinstance(task, t.Kernel) else None
        loads = dict(demand.loads)
        return TaskRow(
            *(self._rank, stream, task.kind, task.name, task.op, demand.engine.value),
            op_class=op_class,
            cores=demand.cores,
            nodes=task.nodes,
            input_types=tuple(_type_name(operand.type) for operand in task.reads),
            output_types=tuple(_type_name(operand.type) for operand in task.writes),
            solo_ns=demand.duration,
            memory_ns=round(loads.pop(MEMORY, 0)),
            link_ns=round(max(loads.values(), default=0)),
        )

    def _control_row(
        self, stream: int, task: t.Produce | t.Consume | t.Record | t.Wait | t.Mark | t.Label | t.Jump | t.Activate
    ) -> TaskRow:
        rank = self._rank
        match task:
            case t.Record() | t.Wait():
                sync_id = self._recorder.sync_id(flag_key(rank, task))
                return TaskRow(rank, stream, f"{task.signal}_{task.kind}", task.name, sync_id=sync_id)
            case t.Mark():
                return TaskRow(rank, stream, task.kind, task.name, log_id=task.log_id)
            case t.Activate():
                return self._activation_row(stream, "notify_record", task.stream)
            case t.Produce():
                return TaskRow(rank, stream, task.kind, "inputs")
            case t.Consume():
                return TaskRow(rank, stream, task.kind, "outputs")
            case t.Label():
                return TaskRow(rank, stream, task.kind, task.name or task.kind)
            case t.Jump():
                return TaskRow(rank, stream, task.kind, task.name or task.kind, nodes=task.nodes)
            case _:
                assert_never(task)

    def _activation_row(self, stream: int, kind: str, woken: int) -> TaskRow:
        sync_id = self._recorder.sync_id((self._rank, "activation", woken))
        return TaskRow(self._rank, stream, kind, f"activate stream {woken}", sync_id=sync_id)

    def _declare(self, row: TaskRow, task: t.Task) -> int:
        reads, writes = t.accesses(task)
        in_place = (
            set(task.in_place)
            if isinstance(task, t.DataTask)
            else range(len(writes))
            if isinstance(task, t.Label)
            else ()
        )
        loaded = self._loaded
        parts = (part for operand in reads for part in operand.parts or (operand,))
        read = (RecordedAccess.of(loaded, operand, port) for port, operand in enumerate(dict.fromkeys(parts)))
        written = (
            RecordedAccess.of(loaded, operand, port, True, port in in_place) for port, operand in enumerate(writes)
        )
        return self._recorder.declare(row, (*read, *written))


def label_positions(sites: Sequence[Site]) -> dict[int, int]:
    return {site.task.label: position for position, site in enumerate(sites) if isinstance(site.task, t.Label)}


def _own_group(task: t.CollectiveTask, rank: int) -> t.Group | None:
    return next((group for group in task.groups if rank in group), None)


def _sequences(program: t.Program, rank: int) -> Iterator[int]:
    """For each collective, stream by stream, how many the rank enters before it in the same group."""
    streams = (program.feed, *program.streams, program.collect)
    exchanges = [task for stream in streams for task in stream if isinstance(task, t.CollectiveTask)]
    entered: Counter[t.Group | None] = Counter()
    sequences = [0] * len(exchanges)
    for index, task in sorted(enumerate(exchanges), key=lambda numbered: numbered[1].turn):
        group = _own_group(task, rank)
        sequences[index] = entered[group]
        entered[group] += 1
    return iter(sequences)


def already_launched(streams: Iterable[Iterable[t.Task]]) -> set[str]:
    """The kernels that carry on the super kernel of the task before them. Signals and marks do not part two."""
    return {
        task.name
        for stream in streams
        for earlier, task in pairwise(task for task in stream if isinstance(task, t.DataTask))
        if isinstance(task, t.Kernel) and task.super_kernel
        if isinstance(earlier, t.Kernel) and earlier.super_kernel == task.super_kernel
    }


def without_launch(demand: Demand, device: Device) -> Demand:
    """A later member of a super kernel is spared its launch, but must still move its bytes."""
    moving = math.ceil(max((time for _, time in demand.loads), default=0))
    return replace(demand, duration=max(demand.duration - device.costs.kernel_launch_ns, moving, 1))


def flag_key(rank: int, task: t.Record | t.Wait) -> tuple[int, t.Signal, int]:
    owner = task.rank if isinstance(task, t.Record) and task.rank is not None else rank
    return owner, task.signal, task.id


def _transfer_demand(task: t.CopyTask | t.Memset, regions: Sequence[Allocation], device: Device) -> Demand:
    operands = (*task.reads, *task.writes)
    if any(regions[operand.region].pool is Pool.HOST for operand in operands):
        return host_copy_demand(sum(operand.type.nbytes for operand in task.writes), device)
    return copy_demand(sum(operand.type.nbytes for operand in operands), device)
