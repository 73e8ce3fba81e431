"""Writes a set of nodes as entries for `--keep-dtype`."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterable

FEWEST_IN_A_PATTERN = 6
_UNWRITABLE = re.compile(r";|^\s|\s$")


def entry(name: str) -> str:
    """The entry for one node. The flag splits at semicolons and trims spaces, so such names become patterns."""
    return _pattern(name) if _UNWRITABLE.search(name) else name


def grouped_entries(kept: Collection[str], candidates: Collection[str]) -> list[str]:
    """The entries for `kept`, with one pattern for each module (a name's prefix) whose candidates are all kept."""
    held, wanted = (Counter(scope for name in names for scope in _scopes(name)) for names in (candidates, kept))

    def written(name: str) -> str:
        whole = (scope for scope in _scopes(name) if held[scope] == wanted[scope] >= FEWEST_IN_A_PATTERN)
        return next((f"{_pattern(scope)}*" for scope in whole), entry(name))

    return list(dict.fromkeys(map(written, kept)))


def _scopes(name: str) -> Iterable[str]:
    """The modules that a node's name lies in, from the outermost inward."""
    return (name[: slash.end()] for slash in re.finditer(r"(?<=.)/", name))


def _pattern(text: str) -> str:
    return _UNWRITABLE.sub("?", glob.escape(text))
