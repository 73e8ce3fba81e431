"""Writes a set of nodes as entries for `--keep-dtype`."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterable

FEWEST_IN_A_PATTERN = 6
_UNWRITABLE = re.compile(r";|^\s|\s$")


def entry(name: str) -> str:
    """The flag splits at semicolons and trims spaces, so a name with those is given as a pattern."""
    return _pattern(name) if _UNWRITABLE.search(name) else name


def grouped_entries(kept: Collection[str], candidates: Collection[str]) -> list[str]:
    """Exporters name nodes by their modules. Where a module's candidates are all kept, one pattern stands for them."""
    held, wanted = (Counter(scope for name in names for scope in _scopes(name)) for names in (candidates, kept))

    def written(name: str) -> str:
        whole = (scope for scope in _scopes(name) if held[scope] == wanted[scope] >= FEWEST_IN_A_PATTERN)
        return next((f"{_pattern(scope)}*" for scope in whole), entry(name))

    return list(dict.fromkeys(map(written, kept)))


def _scopes(name: str) -> Iterable[str]:
    """From the outermost inward."""
    return (name[: slash.end()] for slash in re.finditer(r"(?<=.)/", name))


def _pattern(text: str) -> str:
    return _UNWRITABLE.sub("?", glob.escape(text))
