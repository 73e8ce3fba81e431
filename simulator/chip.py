"""A device as it persists between runs: its memory, its variables, and the programs loaded on it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from npulab.simulator.device import Device
from npulab.simulator.errors import InputError
from npulab.simulator.memory import Allocation, Pools
from npulab.simulator.tasks import Operand, Program, Region, Role
from npulab.simulator.tensors import Array


class Chip:
    def __init__(self, device: Device, rank: int = 0) -> None:
        self.device = device
        self.rank = rank
        self.pools = Pools(device)
        self.variables: dict[str, Allocation] = {}
        self.reserved: Counter[str] = Counter()

    def reserve(self, resources: Mapping[str, int]) -> None:
        if excess := self.device.excess(self.reserved + Counter(resources)):
            raise InputError(f"what is loaded {excess}")
        self.reserved.update(resources)

    def release(self, resources: Mapping[str, int]) -> None:
        self.reserved -= Counter(resources)

    def load(self, program: Program) -> "LoadedProgram":
        """Reserve all that `program` needs, or nothing."""
        with ExitStack() as undo:
            self.reserve(program.resources)
            undo.callback(self.release, program.resources)
            allocations = tuple(self._place(region, undo) for region in program.regions)
            undo.pop_all()
        return LoadedProgram(self, program, allocations)

    def unload(self, loaded: "LoadedProgram") -> None:
        """Give back all but the variables, which outlive their programs."""
        self.release(loaded.program.resources)
        for region, allocation in zip(loaded.program.regions, loaded.allocations, strict=True):
            if region.role is not Role.VARIABLE:
                self.pools.free(allocation)

    def _place(self, region: Region, undo: ExitStack) -> Allocation:
        if region.role is Role.VARIABLE and region.name in self.variables:
            return self.variables[region.name]
        allocation = self.pools.allocate(region.pool, region.size)
        undo.callback(self.pools.free, allocation)
        if region.role is Role.VARIABLE:
            self.variables[region.name] = allocation
            undo.callback(self.variables.pop, region.name)
        return allocation


@dataclass(frozen=True, eq=False)
class LoadedProgram:
    chip: Chip
    program: Program
    allocations: tuple[Allocation, ...]

    def view(self, operand: Operand) -> Array:
        return self.allocations[operand.region].view(operand.offset, operand.type)

    def poison(self, *roles: Role) -> None:
        for region, allocation in zip(self.program.regions, self.allocations, strict=True):
            if region.role in roles:
                allocation.poison()
