"""Union-find. SciPy has one, but importing it would double the time of a small build."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class DisjointSets(Generic[T]):
    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def find(self, item: T) -> T:
        while (parent := self._parent.get(item, item)) is not item:
            self._parent[item] = self._parent.get(parent, parent)
            item = self._parent[item]
        return item

    def join(self, item: T, others: Iterable[T]) -> None:
        for other in others:
            self._parent[self.find(item)] = self.find(other)
