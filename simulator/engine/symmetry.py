"""Finds ranks that are bound to have the same times, so that a timing-only run simulates few of them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from npulab.simulator.engine.conditions import Conditions
from npulab.simulator.hardware.device import Device
from npulab.simulator.hardware.links import next_member
from npulab.simulator.program.tasks import CollectiveTask, Exchange, Group, Jump, Program


def stand_ins(programs: Sequence[Program], device: Device, conditions: Conditions) -> list[int]:
    """For each rank, the one whose simulation stands for it.

    Ranks are alike if they run one program, under the same conditions and on like links, and meet ranks that are alike.
    """
    if conditions.jitter is not None or len(programs) == 1:
        return list(range(len(programs)))
    distinct = {id(program): program for program in programs}
    known: dict[Group, _Members] = {}
    lookups = {key: _own_groups(program, known) for key, program in distinct.items()}
    groups = [[lookup.get(rank) for lookup in lookups[id(program)]] for rank, program in enumerate(programs)]
    rings = {key: _rings(program) for key, program in distinct.items()}
    steered = {key for key, program in distinct.items() if _is_steered(program)}
    network = _Network(device, conditions)
    kinds = _numbered(
        (rank,)
        if id(program) in steered or None in groups[rank]
        else (id(program), network.around(rank, groups[rank], rings[id(program)]), _faults(rank, conditions))
        for rank, program in enumerate(programs)
    )
    while max(refined := _refined(kinds, groups)) > max(kinds):
        kinds = refined
    simulated = _enough(kinds, groups)
    first = {kinds[rank]: rank for rank in sorted(simulated, reverse=True)}
    return [rank if rank in simulated else first[kind] for rank, kind in enumerate(kinds)]


class _Members:
    """A group that is quick to hash and to search, however large it is."""

    def __init__(self, group: Group) -> None:
        self.ranks, self.has = group, frozenset(group)


_Groups = Sequence[Sequence[_Members | None]]


def _own_groups(program: Program, known: dict[Group, _Members]) -> list[Mapping[int, _Members]]:
    """For each way in which the program groups the ranks, each rank's group."""
    tasks = (task for stream in program.streams for task in stream if isinstance(task, CollectiveTask))
    groupings = dict.fromkeys(task.groups for task in tasks)
    shared = ([known.setdefault(group, _Members(group)) for group in grouping] for grouping in groupings)
    return [{rank: members for members in grouping for rank in members.ranks} for grouping in shared]


def _rings(program: Program) -> list[Mapping[int, int]]:
    """For each grouping in which the program shifts, the rank to which each one sends."""
    tasks = (task for stream in program.streams for task in stream if isinstance(task, CollectiveTask))
    groupings = dict.fromkeys(task.groups for task in tasks if task.exchange is Exchange.SHIFT)
    return [{rank: next_member(group, rank) for group in grouping for rank in group} for grouping in groupings]


def _is_steered(program: Program) -> bool:
    """Each rank's own data may then send it another way."""
    return any(isinstance(task, Jump) and task.index for stream in program.streams for task in stream)


def _faults(rank: int, conditions: Conditions) -> Hashable:
    return conditions.slow_ranks.get(rank, 1.0), frozenset(name for at, name in conditions.lost_notifies if at == rank)


class _Network:
    def __init__(self, device: Device, conditions: Conditions) -> None:
        self._links, self._slow = device.links, conditions.slow_links
        self._spans: dict[_Members, int] = {}

    def around(self, rank: int, groups: Sequence[_Members | None], rings: Sequence[Mapping[int, int]]) -> Hashable:
        """What the cost of a rank's collectives depends on, and which links they share, without naming its peers."""
        size, package = self._links.ranks_per_server, self._links.ranks_per_package
        near = range(rank - rank % size, rank - rank % size + size)
        peers = {*near, *(end for ends in self._slow if rank in ends for end in ends)} - {rank}
        reached = [*(group.has for group in groups if group), *({ring[rank]} for ring in rings)]
        links = Counter(
            (within, peer in near, peer // package == rank // package, self._slow.get(frozenset((rank, peer)), 1.0))
            for peer in peers
            if any(within := tuple(peer in ranks for ranks in reached))
        )
        return frozenset(links.items()), tuple(self._servers(group) for group in groups if group)

    def _servers(self, group: _Members) -> int:
        if group not in self._spans:
            self._spans[group] = len({rank // self._links.ranks_per_server for rank in group.ranks})
        return self._spans[group]


def _numbered(descriptions: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(description, len(numbers)) for description in descriptions]


def _refined(kinds: Sequence[int], groups: _Groups) -> list[int]:
    """Each rank's kind, refined: ranks stay alike only if their groups hold the same kinds in the same roles."""
    held: defaultdict[_Members | None, set[tuple[int, int]]] = defaultdict(set)
    for kind, own in zip(kinds, groups, strict=True):
        for role, group in enumerate(own):
            held[group].add((kind, role))
    for group in filter(None, held):  # also those that skip it
        held[group].update((kinds[rank] if rank < len(kinds) else -1, -1) for rank in group.ranks)
    company = dict(zip(held, _numbered(map(frozenset, held.values())), strict=True))
    pairs = zip(kinds, groups, strict=True)
    return _numbered((kind, *((company[group], own.index(group)) for group in own)) for kind, own in pairs)


def _enough(kinds: Sequence[int], groups: _Groups) -> set[int]:
    """A rank of each kind, and in each group of a chosen rank, one of each kind that the group holds."""
    chosen: set[int] = set()
    done: set[_Members | None] = {None}
    covered: set[int] = set()
    for seed, kind in enumerate(kinds):
        pending = [] if kind in covered else [seed]
        chosen.update(pending)
        while pending:
            covered.add(kinds[rank := pending.pop()])
            for group in (group for group in groups[rank] if group not in done):
                assert group
                done.add(group)
                members = (rank for rank in group.ranks if rank < len(kinds))
                needed = {kinds[member]: member for member in sorted(members, key=lambda at: (at in chosen, -at))}
                pending += (member for member in needed.values() if member not in chosen)
                chosen.update(needed.values())
    return chosen
