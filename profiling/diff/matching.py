"""Which task of one schedule is which of another, and what became of it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from npulab.profiling.diff.detours import Detour, find_detours
from npulab.profiling.diff.outline import Entry, Outline, ScheduleOutline


@dataclass(frozen=True, eq=False)
class PlacedEntry:
    entry: Entry
    stream: int
    position: int


class Pair(NamedTuple):
    old: PlacedEntry
    new: PlacedEntry


@dataclass(frozen=True)
class Matching:
    ranks: Sequence[int]
    pairs: Sequence[Pair]
    """The matched tasks, in the new schedule's order."""
    added: Sequence[Entry]
    removed: Sequence[Entry]
    detours: Sequence[Detour]
    entered: Sequence[Entry]
    """The tasks of bodies that only the new run entered. The old model may well have had them."""
    skipped: Sequence[Entry]
    """The tasks of bodies that only the old run entered."""
    branches: tuple[str, ...]
    """What the names start with in the bodies of each node that took several branches."""

    def detour_of(self, name: str) -> Detour | None:
        """The outermost that makes the task or node run more or less often."""
        return next((detour for detour in self.detours if detour.body_runs(name)), None)

    def moved(self) -> list[Pair]:
        """A stream lives on as the one that has the most of its tasks."""
        successor: dict[int, int] = {}
        taken = set()
        for (old, new), _ in Counter((old.stream, new.stream) for old, new in self.pairs).most_common():
            if old not in successor and new not in taken:
                successor[old] = new
                taken.add(new)
        return [pair for pair in self.pairs if successor.get(pair.old.stream) != pair.new.stream]

    def swapped(self) -> Iterator[tuple[Entry, Entry]]:
        """Neighbours on a stream that used to come the other way round. In a loop, branches come as they are taken."""
        moved = set(self.moved())
        stayed = (
            pair for pair in self.pairs if pair not in moved and not pair.new.entry.name.startswith(self.branches)
        )
        for first, second in pairwise(stayed):
            if first.new.stream == second.new.stream and first.old.position > second.old.position:
                yield first.new.entry, second.new.entry

    def waits(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """The (waiter, awaited) that came, and those that went. In a body they depend on the way taken."""
        renamed = {old.entry.name: new.entry.name for old, new in self.pairs}
        before = _waits([*(pair.old.entry for pair in self.pairs), *self.removed], renamed)
        after = _waits([*(pair.new.entry for pair in self.pairs), *self.added], {})
        came, went = (
            [wait for wait in own if wait not in other and not any(map(self.detour_of, wait))]
            for own, other in ((after, before), (before, after))
        )
        return came, went


def _waits(entries: Sequence[Entry], renamed: Mapping[str, str]) -> dict[tuple[str, str], None]:
    return {
        (renamed.get(entry.name, entry.name), renamed.get(awaited, awaited)): None
        for entry in entries
        for awaited in entry.waits
    }


_LIKENESSES: Sequence[Callable[[Entry], Hashable]] = (
    lambda entry: (entry.name, entry.op, entry.type),
    lambda entry: (entry.name, entry.op),
    lambda entry: (entry.op, entry.type),  # exporters renumber their nodes when one is added
)


def match(old: Outline, new: Outline) -> list[Matching]:
    """A matching for each way in which some rank's schedule changed. A rank that only one run has is left out."""
    before = {rank: index for index, schedule in enumerate(old.schedules) for rank in schedule.ranks}
    ranks: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for index, schedule in enumerate(new.schedules):
        for rank in filter(before.__contains__, schedule.ranks):
            ranks[before[rank], index].append(rank)
    return [_match(shared, old.schedules[was], new.schedules[now]) for (was, now), shared in ranks.items()]


def _match(ranks: Sequence[int], old: ScheduleOutline, new: ScheduleOutline) -> Matching:
    detours = find_detours(old.courses, new.courses)

    def is_aside(entry: Entry) -> bool:
        return any(0 in (detour.body_runs(entry.name) or ()) for detour in detours)

    skipped, entered = ([each.entry for each in _placed(side) if is_aside(each.entry)] for side in (old, new))
    unmatched, placed = ([each for each in _placed(side) if not is_aside(each.entry)] for side in (old, new))
    partner: dict[PlacedEntry, PlacedEntry] = {}
    for likeness in _LIKENESSES:
        candidates: defaultdict[Hashable, deque[PlacedEntry]] = defaultdict(deque)
        for each in unmatched:
            candidates[likeness(each.entry)].append(each)
        for each in placed:
            if each not in partner and (alike := candidates.get(likeness(each.entry))):
                partner[each] = alike.popleft()
        matched = set(partner.values())
        unmatched = [each for each in unmatched if each not in matched]
    return Matching(
        ranks,
        pairs=[Pair(partner[each], each) for each in placed if each in partner],
        added=[each.entry for each in placed if each not in partner],
        removed=[each.entry for each in unmatched],
        detours=detours,
        entered=entered,
        skipped=skipped,
        branches=tuple(f"{each.node}/" for each in new.courses if not each.is_loop and len(each.runs) > 1),
    )


def _placed(schedule: ScheduleOutline) -> list[PlacedEntry]:
    return [
        PlacedEntry(entry, stream, position)
        for stream, entries in enumerate(schedule.streams)
        for position, entry in enumerate(entries)
    ]
