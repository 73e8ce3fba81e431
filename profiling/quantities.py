"""Times, sizes and shares as people type them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from npulab.simulator.errors import InputError

TIME = {"ns": 1, "us": 1e3, "µs": 1e3, "ms": 1e6, "s": 1e9}
BYTES = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "kB": 1e3, "MB": 1e6, "GB": 1e9}
PERCENT = {"%": 0.01}


def quantity(text: str | float, units: Mapping[str, float]) -> float:
    """Only zero needs no unit."""
    sizes = {unit.casefold(): size for unit, size in units.items()}
    parts = re.fullmatch(r"\s*\+?([0-9]+\.?[0-9]*|\.[0-9]+)\s*(\S*)\s*", str(text))
    if parts and (unit := parts[2].casefold()) in sizes:
        return float(parts[1]) * sizes[unit]
    if parts and not parts[2] and not float(parts[1]):
        return 0
    raise InputError(f"cannot read {text!r}; write 0, or a number and one of {', '.join(units)}")


@dataclass(frozen=True)
class Allowance:
    """How much a figure may grow: by an amount, or by a share of what it was."""

    text: str
    amount: float = 0
    share: float = 0

    @classmethod
    def read(cls, text: str | float, units: Mapping[str, float]) -> "Allowance":
        figure, written = quantity(text, {**units, **PERCENT}), str(text).strip()
        return cls(written, share=figure) if written.endswith("%") else cls(written, amount=figure)

    def covers(self, old: int, new: int) -> bool:
        return new - old <= self.amount + self.share * old
