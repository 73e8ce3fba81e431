"""Names that differ from each other."""

from collections import Counter
from collections.abc import Iterable


def unique_names(wanted: Iterable[str]) -> list[str]:
    """The names in `wanted`, made unique.

    The first to want a name keeps it. Later ones get a number, skipping any name that another wants.
    """
    names = list(wanted)
    taken = set(names)
    uses: Counter[str] = Counter()
    for position, name in enumerate(names):
        if uses[name]:
            while (numbered := f"{name}_{uses[name]}") in taken:
                uses[name] += 1
            taken.add(numbered)
            names[position] = numbered
        uses[name] += 1
    return names
