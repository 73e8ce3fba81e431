"""Orders of jobs that keep few bytes live."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.memory.lifetimes import Buffer


def depth_first(jobs: Jobs, buffers: Sequence[Buffer]) -> list[Job]:
    """An order with each job as late as its reader allows. The branch that needs most beyond its result leads."""
    made, need = _bytes_made(buffers), Counter[Job]()
    branches: dict[Job, list[Job]] = {}
    for job in jobs.order:
        branches[job], held = sorted(jobs.needs[job], key=lambda branch: made[branch] - need[branch]), 0
        for branch in branches[job]:
            need[job], held = max(need[job], held + need[branch]), held + made[branch]
        need[job] = max(need[job], held + made[job])

    order: dict[Job, None] = {}
    pending = [(job, False) for job in reversed(jobs.order) if not jobs.needed_by[job]]
    while pending:
        job, is_ready = pending.pop()
        if is_ready:
            order[job] = None
        elif job not in order:
            pending += [(job, True), *((branch, False) for branch in reversed(branches[job]))]
    return list(order)


def frees_first(jobs: Jobs, buffers: Sequence[Buffer], order: Sequence[Job]) -> list[Job]:
    """`order`, except that a job that frees as much as it takes runs as soon as it can."""
    position, growth = {job: index for index, job in enumerate(order)}, _bytes_made(buffers)
    waiting = {buffer: set(buffer.users) for buffer in buffers}
    used: defaultdict[Job, list[Buffer]] = defaultdict(list)
    for buffer, users in waiting.items():
        for user in users:
            used[user].append(buffer)
            growth[user] -= buffer.size * (len(users) == 1)
    blockers = {job: len(jobs.needs[job]) for job in order}
    ready = [(growth[job] > 0, position[job]) for job in order if not blockers[job]]
    heapify(ready)
    placed: dict[Job, None] = {}
    while ready:
        if (job := order[heappop(ready)[1]]) in placed:
            continue
        placed[job], changed = None, list(jobs.needed_by[job])
        for later in changed:
            blockers[later] -= 1
        for buffer in used[job]:
            waiting[buffer].remove(job)
            if len(waiting[buffer]) == 1:
                (last,) = waiting[buffer]
                growth[last] -= buffer.size
                changed.append(last)
        for other in (other for other in changed if not blockers[other]):
            heappush(ready, (growth[other] > 0, position[other]))
    return list(placed)


def _bytes_made(buffers: Sequence[Buffer]) -> Counter[Job]:
    made: Counter[Job] = Counter()
    for buffer in buffers:
        made[buffer.writers[0]] += buffer.size
    return made
