"""Tells which weights hold the same values, without reading large ones."""

import hashlib
from collections.abc import Hashable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npulab.compiler.graph.weights import Computed, Expression, FileRange, Fill, Position, Weight


class WeightKey(NamedTuple):
    digest: str
    is_lasting: bool = True
    """Whether it follows from the model's own weights alone, and so is the same in every step."""


class WeightKeys:
    """Two weights have one key if they come from the same weights by the same recipe."""

    def __init__(self, stored: Iterable[tuple[Weight, str]] | None = None) -> None:
        """A compiled model gives the weights that it has `stored`. Any other large one is then a passing value."""
        self._keys = WeakKeyDictionary((weight, WeightKey(digest)) for weight, digest in stored or ())
        self._is_compiled = stored is not None
        self._numbers: dict[Hashable, int] = {}

    def of(self, weight: Weight) -> WeightKey:
        pending = [weight]
        while pending:
            if (last := pending[-1]) in self._keys:
                pending.pop()
            elif missing := [operand for operand in last.operands if operand not in self._keys]:
                pending += missing
            else:
                self._keys[last] = self._derive(last)
        return self._keys[weight]

    def _derive(self, weight: Weight) -> WeightKey:
        operands = [self._keys[operand] for operand in weight.operands]
        is_lasting = all(key.is_lasting for key in operands) and not isinstance(weight.source, Computed)
        essence: object
        if isinstance(source := weight.source, Expression):
            essence = source.recipe(), source.index, [key.digest for key in operands]
        elif (essence := weight.small_content() or (source if isinstance(source, Fill | Position) else None)) is None:
            number = self._numbers.setdefault(source if isinstance(source, FileRange) else object(), len(self._numbers))
            essence, is_lasting = (self._is_compiled, number), not self._is_compiled
        return WeightKey(hashlib.sha256(repr((str(weight.type), essence)).encode()).hexdigest()[:32], is_lasting)
