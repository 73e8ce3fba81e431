"""An axis's values as people type them: `1,2,4`, `1..8`, `10..50+10`, `1..64x2`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import count
from numbers import Real
from typing import Any

from npulab.options import Option
from npulab.profiling.quantities import BYTES, TIME, quantity
from npulab.simulator.errors import InputError
from npulab.simulator.hardware.device import Device

_RANGE = re.compile(r"(.+?)\.\.(.+?)(?:([+x*])(.+))?")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS: dict[str, Mapping[str, float]] = {"bytes": BYTES, "ns": TIME}
_LARGEST = 2**63 - 1


def read_values(name: str, option: Option, given: Any) -> Iterator[Any]:
    """The values of an axis. They come lazily, so that a huge range can be refused without being listed."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | Mapping | Device)
    for entry in given if is_many else [given]:
        if not isinstance(entry, str):
            yield _checked(name, option, entry)
            continue
        for word in map(str.strip, [entry] if option.holds_commas else entry.split(",")):
            yield from _read_word(name, option, word)


def _read_word(name: str, option: Option, word: str) -> Iterable[Any]:
    if not word:
        raise InputError(f"{name} has an empty value; write {name}=A,B with no spaces")
    if word.lower() == "none" and _may_be_none(option):
        return [None]
    if option.kind is str:
        return [word]
    if option.kind is bool:
        return [_checked(name, option, _TRUTH.get(word.lower(), word))]
    numbers = _range(name, found) if (found := _RANGE.fullmatch(word)) else [_number(name, word)]
    return (_checked(name, option, number) for number in numbers)


def _may_be_none(option: Option) -> bool:
    return type(None) in option.types or Sequence[str] in option.types


def _range(name: str, found: re.Match[str]) -> Iterator[Decimal]:
    """The numbers in a range. They are decimal, so that `0.1..0.3+0.1` ends on 0.3."""
    first, last, step = (_number(name, text) for text in (found[1], found[2], found[4] or "1"))
    multiplies = found[3] in ("x", "*")
    if last < first or step <= (1 if multiplies else 0) or (multiplies and first <= 0):
        raise InputError(f"the range {name}={found[0]} does not rise; write one like 1..8, 10..50+10 or 1..64x2")
    for index in count():
        if (number := first * step**index if multiplies else first + step * index) > last:
            return
        yield number


def _number(name: str, text: str) -> Decimal:
    try:
        number = float(text)
    except ValueError:
        if not (units := _UNITS.get(name.rpartition("_")[2])):
            raise InputError(f"{name} takes numbers, as in 1,2,4 or 1..64x2; got {text!r}") from None
        number = round(quantity(text, units))
    if not math.isfinite(number):
        raise InputError(f"{name} takes finite numbers, got {text!r}")
    return Decimal(text if text.isdecimal() else repr(number))


def _checked(name: str, option: Option, value: Any) -> Any:
    if value is None and not _may_be_none(option):
        raise InputError(f"{name} cannot be None")
    if value is None or option.kind is str or (option.kind is bool and isinstance(value, bool)):
        return value
    if option.kind is bool:
        raise InputError(f"{name} is true or false, got {value!r}")
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or not abs(number) <= _LARGEST:
        raise InputError(f"{name} takes numbers of up to 18 digits, got {value}")
    if option.kind is int and number != int(number):
        raise InputError(f"{name} takes whole numbers, got {value}")
    return option.kind(value)
