"""The two kinds of failure that users meet. Every layer raises these; only the command line prints them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text`, with escapes for what a terminal would obey, and for the bytes of a file name that are not UTF-8."""

    def escape(found: re.Match[str]) -> str:
        return ascii(found[0])[1:-1].replace("udc", "x")

    return _UNPRINTABLE.sub(escape, text)


class NpulabError(Exception):
    """A failure with a message written for the user."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(NpulabError):
    """A model, file, option or input that npulab cannot use."""


class ScheduleError(NpulabError):
    """A schedule that is wrong: it races, stalls or leaves its memory."""


def describe_invalid(error: "ValidationError") -> str:
    """What is wrong with a validated file, key by key."""
    return some((f"{'.'.join(map(str, fault['loc'])) or 'file'}: {fault['msg']}" for fault in error.errors()), "; ")


def suggest_keys(error: "ValidationError", places: Mapping[str, str]) -> str:
    """A hint for keys that are misspelt or in the wrong section. `places` gives each key with its section."""
    unknown = (str(fault["loc"][-1]) for fault in error.errors() if fault["type"] == "extra_forbidden")
    near = [places[match] for key in unknown for match in get_close_matches(key.lower(), places, n=1)]
    return f"; did you mean {', '.join(near)}?" if near else ""


def some(items: Iterable[object], separator: str = ", ", limit: int = 8) -> str:
    """The first few of `items`, so that a message stays short however many there are."""
    texts = [str(item) for item in items]
    more = [f"and {len(texts) - limit} more"] if len(texts) > limit else []
    return separator.join(texts[:limit] + more)


def nearest_divisors(given: int, divided: int, works: Callable[[int], bool] = lambda _: True) -> list[int]:
    """The nearest sizes, below and above the `given` one, that divide `divided` and that `works` allows."""
    low = [size for size in range(1, math.isqrt(divided) + 1) if not divided % size]
    sizes = sorted(filter(works, {*low, *(divided // size for size in low)}))
    return [size for size in sizes if size < given][-1:] + [size for size in sizes if size > given][:1]


def nearest_multiples(size: int, unit: int) -> str:
    """What to try in place of a `size` that `unit` does not divide."""
    return " or ".join(str(unit * times) for times in (size // unit, size // unit + 1) if times)
