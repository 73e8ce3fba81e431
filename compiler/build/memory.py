"""Memory planning: a region and an offset for every value."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from npulab.compiler.build.aliases import Aliases
from npulab.compiler.build.arenas import Arena, pack_arena
from npulab.compiler.build.copies import shared_with_peers
from npulab.compiler.build.events import Schedule
from npulab.compiler.build.jobs import Jobs
from npulab.compiler.build.lifetimes import Buffer, Peak, block_size, find_buffers
from npulab.compiler.graph import Value, Weight
from npulab.compiler.graph.names import unique_names
from npulab.compiler.ops.storage import Constant, Source, Variable
from npulab.compiler.options import BuildOptions
from npulab.simulator.device import Device, Pool
from npulab.simulator.errors import InputError
from npulab.simulator.memory import ALIGNMENT
from npulab.simulator.tasks import Operand, Region, Role
from npulab.simulator.units import round_up

VARIABLE_GUARD_BYTES = 1024


class Place(NamedTuple):
    region: int
    offset: int


@dataclass(frozen=True)
class MemoryPlan:
    aliases: Aliases
    regions: tuple[Region, ...]
    places: Mapping[Value, Place]
    """Where each owner lives."""
    staged: tuple[Place, ...]
    """The host's buffer for each input, and then for each output."""
    preloaded: Mapping[Value, Weight]
    stands_for: Mapping[Value, Value]
    """For a constant that is stored once for several nodes, the one that names it."""
    peak: Peak

    def operand(self, value: Value) -> Operand:
        root, owner = self.aliases.root[value], self.aliases.owner[value]
        place = self.places[owner]
        if isinstance(owner.op, Variable):
            return Operand(*place, value.type, self._names[owner], self.aliases.version[value], self._updates[owner])
        stride = 0 if isinstance(owner.op, Constant) else 1
        return Operand(*place, value.type, self._names[self.stands_for.get(root, root)], stride=stride)

    @cached_property
    def _names(self) -> Mapping[Value, str]:
        """Inputs and weights keep their names. Among other values of one name, the last is the user's."""
        roots = sorted(self.aliases.readers, key=lambda root: (not _is_declared(root), -root.node.serial))
        wanted = (root.op.name if isinstance(root.op, Variable) else root.name for root in roots)
        return dict(zip(roots, unique_names(wanted), strict=True))

    @cached_property
    def _updates(self) -> Mapping[Value, int]:
        updates: defaultdict[Value, int] = defaultdict(int)
        for value, version in self.aliases.version.items():
            owner = self.aliases.owner[value]
            updates[owner] = max(updates[owner], version)
        return updates


def activation_buffers(jobs: Jobs, schedule: Schedule, device: Device, options: BuildOptions) -> list[Buffer]:
    """The buffers that share HBM. Every schedule of the same jobs has the same ones, with other lifetimes."""
    graph, aliases = jobs.graph, jobs.aliases
    elsewhere = shared_with_peers(graph, aliases).union(aliases.owner[value] for value in graph.outputs.values())
    owners = dict.fromkeys(aliases.owner.values())
    return find_buffers(
        [owner for owner in owners if not (isinstance(owner.op, Source) or owner in elsewhere)], jobs, schedule, device
    )


def plan_memory(
    jobs: Jobs, schedule: Schedule, activations: Arena, device: Device, options: BuildOptions
) -> MemoryPlan:
    graph, aliases = jobs.graph, jobs.aliases
    regions: list[Region] = []
    places: dict[Value, Place] = {}

    def add_region(name: str, role: Role, pool: Pool, size: int, offsets: Iterable[tuple[Value, int]]) -> None:
        places.update((owner, Place(len(regions), offset)) for owner, offset in offsets)
        regions.append(Region(name, role, pool, size))

    def side_by_side(values: Sequence[Value]) -> tuple[list[int], int]:
        *offsets, size = accumulate((block_size(value.type.nbytes, device) for value in values), initial=0)
        return offsets, size

    def add_arena(pool: Pool, arena: Arena) -> None:
        placed = zip(arena.buffers, arena.packing.offsets, strict=True)
        offsets = ((owner, start + offset) for buffer, start in placed for owner, offset in buffer.parts.items())
        add_region("activations", Role.ACTIVATIONS, pool, arena.packing.size, offsets)

    owners = list(dict.fromkeys(aliases.owner.values()))
    outputs = [aliases.owner[value] for value in graph.outputs.values()]
    exchanged = shared_with_peers(graph, aliases)
    add_arena(Pool.HBM, activations)
    p2p = find_buffers([owner for owner in owners if owner in exchanged], jobs, schedule, device)
    add_arena(Pool.P2P, pack_arena(p2p, schedule, options))

    for role, values in ((Role.INPUTS, graph.inputs), (Role.OUTPUTS, outputs)):
        offsets, size = side_by_side(values)
        add_region(role.value, role, Pool.HBM, size, zip(values, offsets, strict=True))
    offsets, size = side_by_side([*graph.inputs, *outputs])
    staged = tuple(Place(len(regions), offset) for offset in offsets)
    add_region("staging", Role.STAGING, Pool.HOST, size, ())

    stands_for = _stored_once(owners)
    preloaded = {constant: constant.weight for constant in stands_for.values() if constant.weight}
    # The first and last blocks stay empty, so that a kernel that overruns a weight is still inside.
    *offsets, end = accumulate(
        (round_up(weight.type.nbytes, ALIGNMENT) for weight in preloaded.values()), initial=ALIGNMENT
    )
    offset_of = dict(zip(preloaded, offsets, strict=True))
    stored = ((constant, offset_of[first]) for constant, first in stands_for.items())
    add_region("weights", Role.WEIGHTS, Pool.HBM, end + ALIGNMENT if preloaded else 0, stored)

    for owner, variable in _variables(owners).items():
        size = block_size(owner.type.nbytes, device) + VARIABLE_GUARD_BYTES
        add_region(variable.name, Role.VARIABLE, Pool.HBM, size, [(owner, 0)])
        preloaded[owner] = variable.initial
    return MemoryPlan(aliases, tuple(regions), places, staged, preloaded, stands_for, activations.peak)


def _is_declared(value: Value) -> bool:
    return bool(value.op.name) if isinstance(value.op, Constant) else isinstance(value.op, Source)


def _stored_once(owners: Iterable[Value]) -> dict[Value, Value]:
    """For each constant, the first with the same values. Large ones are told apart by their source, and never read."""
    first: dict[Hashable, Value] = {}
    stands_for = {}
    for owner in owners:
        if isinstance(owner.op, Constant):
            content = owner.op.weight.small_content()
            stands_for[owner] = first.setdefault(owner.op.weight if content is None else (owner.type, content), owner)
    return stands_for


def _variables(owners: Iterable[Value]) -> dict[Value, Variable]:
    variables = {owner: owner.op for owner in owners if isinstance(owner.op, Variable)}
    seen: set[str] = set()
    for variable in variables.values():
        if variable.name in seen:
            raise InputError(f"the graph declares the variable {variable.name!r} twice")
        seen.add(variable.name)
    return variables
