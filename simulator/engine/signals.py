"""The flags behind a program's events and notifies."""

from collections import deque

import simpy


class Flag:
    """A signal's flag. One record releases one wait, in order of arrival, and that wait clears the flag."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._waiters: deque[simpy.Event] = deque()
        self.is_set = False

    def record(self) -> None:
        if self._waiters:
            self._waiters.popleft().succeed()
        else:
            self.is_set = True

    def wait(self) -> simpy.Event | None:
        """What to wait for, unless the flag was set."""
        if self.is_set:
            self.is_set = False
            return None
        self._waiters.append(released := self._env.event())
        return released
