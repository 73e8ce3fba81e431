"""Fair sharing of a chip's memory and link bandwidth among the tasks that are running."""

import math
from collections import defaultdict
from dataclasses import dataclass

import simpy

from npulab.simulator.work import Demand

ROUNDING = 1e-6


@dataclass(eq=False, slots=True)
class _Flow:
    remaining: float
    shares: list[tuple[str, float]]
    """The fraction of each channel that the flow takes at full speed."""
    done: simpy.Event
    speed: float = 1.0


class Bandwidth:
    """Shares each channel among the running flows by max-min fairness, with one timer for whichever ends first."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._flows: list[_Flow] = []
        self._updated = env.now
        self._timer: simpy.Event | None = None

    def run(self, demand: Demand, stretch: float = 1.0) -> simpy.Event:
        """An event that fires when `demand` is met. `stretch` slows the task without adding to its bytes."""
        duration = demand.duration * stretch
        flow = _Flow(duration, [(channel, busy / duration) for channel, busy in demand.loads], self._env.event())
        self._advance()
        self._flows.append(flow)
        self._replan()
        return flow.done

    def _advance(self) -> None:
        elapsed, self._updated = self._env.now - self._updated, self._env.now
        for flow in self._flows:
            flow.remaining -= elapsed * flow.speed

    def _replan(self) -> None:
        _set_speeds(self._flows)
        soonest = min(flow.remaining / flow.speed for flow in self._flows)
        self._timer = self._env.timeout(max(0, math.ceil(soonest - ROUNDING)))
        self._timer.callbacks.append(self._finish)

    def _finish(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return
        self._advance()
        for flow in self._flows:
            if flow.remaining <= ROUNDING:
                flow.done.succeed()
        self._flows = [flow for flow in self._flows if not flow.done.triggered]
        if self._flows:
            self._replan()


def _set_speeds(flows: list[_Flow]) -> None:
    """Serve each channel's modest users in full and split the rest evenly. A flow's slowest channel sets its pace."""
    users: defaultdict[str, list[tuple[float, _Flow]]] = defaultdict(list)
    for flow in flows:
        flow.speed = 1.0
        for channel, share in flow.shares:
            users[channel].append((share, flow))
    for wanted in users.values():
        free = 1.0
        for served, (share, flow) in enumerate(sorted(wanted, key=lambda user: user[0])):
            fair = free / (len(wanted) - served)
            if share > fair + ROUNDING:
                flow.speed = min(flow.speed, fair / share)
            free -= min(share, fair)
