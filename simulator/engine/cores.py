"""An engine's cores, first come, first served. Unlike SimPy's container, it makes an event only for a wait."""

from collections import deque

import simpy


class CorePool:
    def __init__(self, env: simpy.Environment, count: int) -> None:
        self._env, self._free = env, count
        self._queue: deque[tuple[int, simpy.Event]] = deque()

    def take(self, count: int) -> simpy.Event | None:
        """What to wait for, if the cores cannot be had at once."""
        if count <= self._free and not self._queue:
            self._free -= count
            return None
        self._queue.append((count, granted := self._env.event()))
        return granted

    def give_back(self, count: int) -> None:
        self._free += count
        while self._queue and self._queue[0][0] <= self._free:
            wanted, granted = self._queue.popleft()
            self._free -= wanted
            granted.succeed()
