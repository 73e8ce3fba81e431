"""Small compiled schedules with one change each, judged by the checker and by trying every interleaving."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace

import npulab
from npulab.profiling.checker import Verdict, check_trace
from tests.support.devices import device_with
from tests.support.interleavings import harm
from tests.support.recipes import COLLECTIVES, LOCAL_MOVES, Move, Recipe, work_out
from tests.support.schedules import Touch, rehearsed, steps_of, trace_of

ALIGNMENT = 32
MUTANTS_OF_ONE_SCHEDULE = 20
MUTATIONS = {}


@dataclass(frozen=True)
class Judged:
    mutation: str
    harm: str | None
    verdict: Verdict
    steps: list

    @property
    def agree(self):
        return self.verdict.passed == (self.harm is None)


def judged_mutants(seed):
    """An endless run of them. A change is made to rank 0: in both steps, or now and then in one."""
    rng = random.Random(seed)
    while True:
        trace = _small_trace(rng)
        original = [{stream: _unmarked(tasks) for stream, tasks in step.items()} for step in steps_of(trace)]
        _note_slices(original, trace)
        seen = [original]
        for _ in range(MUTANTS_OF_ONE_SCHEDULE):
            name, choices, changed = rng.choice(list(MUTATIONS)), rng.random(), rng.choice([{0, 1}] * 4 + [{0}, {1}])
            steps = [{stream: list(tasks) for stream, tasks in step.items()} for step in original]
            try:
                for step in changed:
                    own = [tasks for (rank, _), tasks in steps[step].items() if rank == 0]
                    MUTATIONS[name](own, random.Random(choices), trace)
            except IndexError:  # the schedule has nothing of that kind to choose from
                continue
            if steps not in seen:
                seen.append(steps)
                yield Judged(name, _harm(steps, trace), check_trace(trace_of(steps, trace)), steps)


def _small_trace(rng):
    """A schedule on several streams. Buckets are left out, as moving a part of one breaks a rule of its own."""
    while True:
        ranks = rng.choice([1, 1, 1, 2])
        kinds = [*LOCAL_MOVES, "accumulate", *(kind for kind in COLLECTIVES if kind != "bucket" and ranks > 1)]
        moves = [Move(rng.choice(kinds), *(rng.randrange(12) for _ in range(3))) for _ in range(rng.randint(3, 7))]
        graph = work_out(Recipe(tuple(moves), 1, ranks, rng.random() < 0.3, rng.random() < 0.5), steps=1).graph
        policies = {"streams": rng.choice(["auto", "auto", "engine"]), "memory": rng.choice(["packed", "unshared"])}
        model = npulab.compile(graph, device=device_with(event_record_ns=0), disable_passes="all", **policies)
        if 1 < model.counts["streams"] <= 4 - ranks and model.nodes <= 12 // ranks:
            return rehearsed(model, ranks)


def _unmarked(tasks):
    return [task for task in tasks if task.kind != "mark"]


def _note_slices(steps, trace):
    """So that the search knows which bytes of its tensor each read wants, wherever a mutation puts them."""
    starts = {(row["rank"], row["pool"], row["tensor"]): row["address"] for row in trace.preloaded.to_pylist()}
    lanes = [(rank, tasks) for step in steps for (rank, _), tasks in step.items()]
    for rank, tasks in lanes:
        starts |= {(rank, t.pool, t.tensor): t.address for task in tasks for t in task.touches if t.write}
    for rank, tasks in lanes:
        _retouch([tasks], lambda t, rank=rank: replace(t, within=t.address - starts[rank, t.pool, t.tensor]))


def _harm(steps, trace):
    loaded = [(row.pop("rank"), Touch(**row, write=True)) for row in trace.preloaded.to_pylist()]
    members = defaultdict(list)
    for row in trace.groups.to_pylist():
        members[row["group"]].append(row["rank"])
    return harm(steps, loaded, members)


def _mutation(name):
    return lambda mutate: MUTATIONS.setdefault(name, mutate)


def _pick(streams, rng, *kinds):
    """A stream's list, and the place in it of a task whose kind ends in one of `kinds`."""
    places = [(tasks, place) for tasks in streams for place, task in enumerate(tasks) if task.kind.endswith(kinds)]
    return rng.choice(places)


def _retouch(streams, change):
    for tasks in streams:
        tasks[:] = [replace(task, touches=tuple(map(change, task.touches))) for task in tasks]


def _buffer(streams, rng, trace):
    """A write to planned memory that no one else owns, and the addresses of its region."""
    regions = [row for row in trace.regions.to_pylist() if row["rank"] == 0 and row["role"] != "variable"]
    write = rng.choice([touch for tasks in streams for task in tasks for touch in task.touches if touch.write])
    spans = (range(row["address"], row["address"] + row["size"]) for row in regions if row["pool"] == write.pool)
    return write, [span for span in spans if write.address in span][0]  # noqa: RUF015


@_mutation("drop a wait or record")
def _drop_signal(streams, rng, trace):
    tasks, place = _pick(streams, rng, "_wait", "_record")
    del tasks[place]


@_mutation("drop a wait and its record")
def _drop_event(streams, rng, trace):
    tasks, place = _pick(streams, rng, "event_wait")
    dropped = tasks[place].sync_id
    for tasks in streams:
        tasks[:] = [task for task in tasks if task.sync_id != dropped]


@_mutation("move a wait or record")
def _move_signal(streams, rng, trace):
    tasks, place = _pick(streams, rng, "_wait", "_record")
    target = rng.choice([tasks, tasks, rng.choice(streams)])
    target.insert(max(0, place + rng.randint(-3, 3)), tasks.pop(place))


@_mutation("retarget a wait or record")
def _retarget(streams, rng, trace):
    """It takes another's id, and often that one takes its id in return."""
    kind = rng.choice(["event_wait", "event_record"])
    (tasks, place), (others, other) = _pick(streams, rng, kind), _pick(streams, rng, kind)
    own, taken = tasks[place].sync_id, others[other].sync_id
    tasks[place] = replace(tasks[place], sync_id=taken)
    if rng.random() < 0.7:
        others[other] = replace(others[other], sync_id=own)


@_mutation("shift a buffer")
def _shift(streams, rng, trace):
    """For all who use it, or only for its writer or its readers."""
    write, region = _buffer(streams, rng, trace)
    room = range(region.start, region.stop - write.size + 1, ALIGNMENT)
    address = rng.choice(rng.choice([room, [near for near in room if abs(near - write.address) <= 4 * ALIGNMENT]]))
    sides = rng.choice([(True, False)] * 4 + [(True,), (False,)])
    _retouch(streams, lambda t: replace(t, address=address + t.within) if _same(t, write) and t.write in sides else t)


@_mutation("shrink a buffer")
def _shrink(streams, rng, trace):
    write, _ = _buffer(streams, rng, trace)
    size, sides = rng.choice(range(4, write.size, 4)), rng.choice([(True, False), (True,), (False,)])

    def shrunk(touch):
        return replace(touch, size=max(0, min(touch.size, size - touch.within)))

    _retouch(streams, lambda t: shrunk(t) if _same(t, write) and t.write in sides else t)


def _same(touch, write):
    return (touch.pool, touch.tensor) == (write.pool, write.tensor)


@_mutation("swap two tasks")
def _swap(streams, rng, trace):
    tasks, first = _pick(streams, rng, "kernel", "copy", "memset", "collective")
    second = rng.choice([place for place in range(len(tasks)) if 0 < abs(place - first) <= 3])
    tasks[first], tasks[second] = tasks[second], tasks[first]


@_mutation("move a task to another stream")
def _move_task(streams, rng, trace):
    tasks, place = _pick(streams, rng, "kernel", "copy", "memset", "collective")
    target = rng.choice([other for other in streams if other is not tasks])
    target.insert(rng.randint(0, len(target)), tasks.pop(place))


@_mutation("drop a clear")
def _drop_clear(streams, rng, trace):
    tasks, place = _pick(streams, rng, "memset")
    del tasks[place]
