"""Which task of one schedule is which of another, and what became of it."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from npulab.profiling.diff.outline import Entry, Outline, Schedule


@dataclass(frozen=True, eq=False)
class Placed:
    entry: Entry
    stream: int
    position: int


class Pair(NamedTuple):
    old: Placed
    new: Placed


@dataclass(frozen=True)
class Matching:
    ranks: Sequence[int]
    pairs: Sequence[Pair]
    """In the new schedule's order."""
    added: Sequence[Entry]
    removed: Sequence[Entry]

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
        """Neighbours on a stream that used to come the other way round."""
        moved = set(self.moved())
        for first, second in pairwise(pair for pair in self.pairs if pair not in moved):
            if first.new.stream == second.new.stream and first.old.position > second.old.position:
                yield first.new.entry, second.new.entry

    def waits(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """The (waiter, awaited) that came, and those that went."""
        renamed = {old.entry.name: new.entry.name for old, new in self.pairs}
        before = _waits([*(pair.old.entry for pair in self.pairs), *self.removed], renamed)
        after = _waits([*(pair.new.entry for pair in self.pairs), *self.added], {})
        return [wait for wait in after if wait not in before], [wait for wait in before if wait not in after]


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
    """One for each way in which some rank's schedule changed. A rank that only one run has is left out."""
    before = {rank: index for index, schedule in enumerate(old.schedules) for rank in schedule.ranks}
    ranks: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for index, schedule in enumerate(new.schedules):
        for rank in filter(before.__contains__, schedule.ranks):
            ranks[before[rank], index].append(rank)
    return [_match(shared, old.schedules[was], new.schedules[now]) for (was, now), shared in ranks.items()]


def _match(ranks: Sequence[int], old: Schedule, new: Schedule) -> Matching:
    unmatched, placed = _placed(old), _placed(new)
    partner: dict[Placed, Placed] = {}
    for likeness in _LIKENESSES:
        candidates: defaultdict[Hashable, deque[Placed]] = defaultdict(deque)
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
    )


def _placed(schedule: Schedule) -> list[Placed]:
    return [
        Placed(entry, stream, position)
        for stream, entries in enumerate(schedule.streams)
        for position, entry in enumerate(entries)
    ]
