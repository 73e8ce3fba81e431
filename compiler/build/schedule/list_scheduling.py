"""List scheduling: each job in turn goes to the lane on which it can start first, counting the events that it needs."""

import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.schedule.bounds import time_to_end
from npulab.compiler.build.schedule.streams import MAIN
from npulab.simulator.hardware.device import Device
from npulab.simulator.program.work import CORE_ENGINES, Engine

COLLECTIVES = -1
"""The lane of collectives. Lanes that a user asked for lie below it, and those that are free to use from `MAIN` up."""


@dataclass(frozen=True)
class Style:
    width: int
    """The most lanes that kernels are spread over."""
    caution: float = 1.0
    """How many times its own cost an event must save."""
    keeps_order: bool = False
    """Whether jobs are placed in the graph's order, rather than as they come ready and the most urgent first."""
    seed: int | None = None
    """The seed with which the urgency of jobs is perturbed."""


@dataclass(frozen=True)
class ListSchedule:
    order: tuple[Job, ...]
    lanes: tuple[int, ...]
    """The lane of each job in `order`."""


def list_schedule(jobs: Jobs, pinned: Mapping[Job, int], device: Device, style: Style) -> ListSchedule:
    """Draft a schedule, modelling cores and events. Bandwidth is left to the simulator, which judges the draft."""
    urgency = time_to_end(jobs, _durations(jobs, style.seed))
    board = _Board(jobs, device, style, urgency)
    chain = _main_chain(jobs, urgency)
    for job in jobs.order if style.keeps_order else _as_they_come_ready(jobs, board, urgency):
        if job in pinned:
            board.place(job, [pinned[job]])
        elif job.demand.engine is Engine.COLLECTIVE:
            board.place(job, [COLLECTIVES])
        else:
            board.place(job, [MAIN] if job in chain else board.candidates(job))
    return ListSchedule(tuple(board.lane), tuple(board.lane.values()))


def _durations(jobs: Jobs, seed: int | None) -> dict[Job, int] | None:
    if seed is None:
        return None
    rng = random.Random(seed)
    return {job: 1 + int(job.demand.duration * rng.uniform(0.3, 1.7)) for job in jobs.order}


def _main_chain(jobs: Jobs, urgency: Mapping[Job, int]) -> set[Job]:
    """The critical path, as far as the first collective. What follows that would hold up the main lane."""
    chain: set[Job] = set()
    job = max(jobs.order, key=urgency.__getitem__, default=None)
    while job and job.demand.engine is not Engine.COLLECTIVE:
        chain.add(job)
        job = max(jobs.needed_by[job], key=urgency.__getitem__, default=None)
    return chain


class _Board:
    """When each lane and each core comes free, given the jobs placed so far."""

    def __init__(self, jobs: Jobs, device: Device, style: Style, urgency: Mapping[Job, int]) -> None:
        self.lane: dict[Job, int] = {}
        self.end: dict[Job, int] = {}
        self._jobs, self._style, self._urgency = jobs, style, urgency
        self._event = device.costs.event_record_ns
        self._cores = {engine: [0] * device.cores.count(engine) for engine in CORE_ENGINES}
        self._free: defaultdict[int, int] = defaultdict(int)
        self._open = [MAIN]
        self._heir: dict[int, Job | None] = {}
        """The most urgent successor of each lane's last job."""
        self._known: dict[tuple[int, int], int] = {}
        """For a lane and another, the end of the latest job there that it has waited for."""
        self._records: Counter[Job | None] = Counter()

    def opening(self, engine: Engine) -> int:
        """When a job of `engine` could start at the earliest."""
        if engine is Engine.COLLECTIVE:
            return self._free[COLLECTIVES]
        lane = min(map(self._free.__getitem__, self._open)) if len(self._open) == self._style.width else 0
        return max(lane, self._cores[engine][0] if engine in self._cores else 0)

    def candidates(self, job: Job) -> Iterable[int]:
        """The lanes of its needs, the main one, the idlest, the idlest that no job is heir to, and a new one."""
        lanes = {MAIN, *(self.lane[need] for need in self._jobs.needs[job] if self.lane[need] >= MAIN)}
        by_idleness = sorted(self._open, key=self._free.__getitem__)
        lanes.add(by_idleness[0])
        lanes.add(next((lane for lane in by_idleness if not self._rival(job, lane)), MAIN))
        if len(self._open) < self._style.width:
            lanes.add(len(self._open))
        return lanes

    def place(self, job: Job, lanes: Iterable[int]) -> None:
        demand, latest = job.demand, self._latest_needs(job)
        cores = self._cores[demand.engine][demand.cores - 1] if demand.cores else 0
        _, lane, start, awaited = min(self._offer(job, lane, latest, cores) for lane in lanes)
        for source, need in awaited.items():
            self._free[source] += self._event
            self._records[need] += 1
            self._known[lane, source] = self.end[need] if need else 0
        if lane == len(self._open):
            self._open.append(lane)
        self.lane[job] = lane
        self.end[job] = self._free[lane] = start + demand.duration
        self._heir[lane] = max(self._jobs.needed_by[job], key=self._urgency.__getitem__, default=None)
        if demand.cores:
            # Take the cores that came free last, and leave the earlier ones to a later, smaller kernel.
            free = self._cores[demand.engine]
            idle = bisect_right(free, start)
            free[idle - demand.cores : idle] = [self.end[job]] * demand.cores
            free.sort()

    def _latest_needs(self, job: Job) -> Mapping[int, Job | None]:
        """The job's latest need on each lane. None stands for the start of the step."""
        needs = sorted(self._jobs.needs[job], key=self.end.__getitem__)
        return {self.lane[need]: need for need in needs} if needs else {MAIN: None}

    def _offer(
        self, job: Job, lane: int, latest: Mapping[int, Job | None], cores: int
    ) -> tuple[float, int, int, dict[int, Job | None]]:
        """What starting on `lane` costs, the lane, when that would be, and the needs that take an event."""
        start, awaited = max(self._free[lane], cores), {}
        for source, need in latest.items():
            end = self.end[need] if need else 0
            if source != lane and self._known.get((lane, source), -1) < end:
                awaited[source] = need
                start = max(start, end + self._event * (1 + self._records[need]))
        leaves_main = lane != MAIN and lane not in latest  # and so will need an event to return
        cost = start + self._style.caution * self._event * (len(awaited) + leaves_main)
        if rival := self._rival(job, lane):
            cost += min(job.demand.duration, 2 * self._event) * (self._urgency[rival] > self._urgency[job])
        return cost, lane, start, awaited

    def _rival(self, job: Job, lane: int) -> Job | None:
        """Another job that is still to be placed, and would need no event if it came next on `lane`."""
        heir = self._heir.get(lane)
        return None if heir is job or heir in self.lane else heir


def _as_they_come_ready(jobs: Jobs, board: _Board, urgency: Mapping[Job, int]) -> Iterator[Job]:
    """Whichever engine can start first takes the most urgent job that is ready then. The caller places each."""
    index = {job: position for position, job in enumerate(jobs.order)}
    blockers = {job: len(jobs.chained.needs[job]) for job in jobs.order}
    queues: defaultdict[Engine, _Queue] = defaultdict(_Queue)

    def release(job: Job) -> None:
        ready = max(map(board.end.__getitem__, jobs.needs[job]), default=0)
        heappush(queues[job.demand.engine].coming, (ready, -urgency[job], index[job]))

    for job in jobs.order:
        if not blockers[job]:
            release(job)
    for _ in jobs.order:
        offers = ((queue.offer(board.opening(engine)), engine) for engine, queue in queues.items() if queue)
        yield (job := jobs.order[heappop(queues[min(offers)[1]].ready)[1]])
        for later in jobs.chained.needed_by[job]:
            blockers[later] -= 1
            if not blockers[later]:
                release(later)


class _Queue:
    """One engine's jobs whose needs have all been placed."""

    def __init__(self) -> None:
        self.coming: list[tuple[int, int, int]] = []
        """The jobs that are not ready yet, by when their needs end."""
        self.ready: list[tuple[int, int]] = []
        """The jobs that are ready, by urgency."""
        self._now = 0

    def __bool__(self) -> bool:
        return bool(self.coming or self.ready)

    def offer(self, opening: int) -> tuple[int, tuple[int, int]]:
        """When the next job could start, and which it is."""
        self._now = max(opening, self._now if self.ready else self.coming[0][0])
        while self.coming and self.coming[0][0] <= self._now:
            heappush(self.ready, heappop(self.coming)[1:])
        return self._now, self.ready[0]
