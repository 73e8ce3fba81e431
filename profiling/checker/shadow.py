"""What each byte of a pool holds, and who has touched it since it was written."""

from bisect import bisect_left
from dataclasses import dataclass, field

from npulab.profiling.checker.rows import Access

BEYOND = 1 << 65


@dataclass(slots=True)
class ShadowRange:
    start: int
    end: int
    write: Access | None = None
    reads: dict[int, Access] = field(default_factory=dict)
    """The last read on each lane."""


class Shadow:
    """Cells that cover all addresses, in order. A write merges all that it covers."""

    def __init__(self) -> None:
        self._starts = [-BEYOND]
        self._cells = [ShadowRange(-BEYOND, BEYOND)]

    def cells(self, access: Access) -> list[ShadowRange]:
        """The cells that `access` covers, cut so that each lies wholly inside it."""
        first, last = self._cut(access.start), self._cut(access.end)
        return self._cells[first:last]

    def overwrite(self, write: Access) -> list[ShadowRange]:
        """Record `write` as one cell, and return the cells that it replaces."""
        first, last = self._cut(write.start), self._cut(write.end)
        replaced = self._cells[first:last]
        self._cells[first:last] = [ShadowRange(write.start, write.end, write)]
        del self._starts[first + 1 : last]
        return replaced

    def _cut(self, address: int) -> int:
        index = bisect_left(self._starts, address)
        if index == len(self._starts) or self._starts[index] != address:
            around = self._cells[index - 1]
            self._starts.insert(index, address)
            self._cells.insert(index, ShadowRange(address, around.end, around.write, dict(around.reads)))
            around.end = address
        return index
