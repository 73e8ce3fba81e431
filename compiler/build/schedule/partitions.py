"""Cuts a graph into connected partitions of one engine and one label each, with no cycle among them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.schedule.directives import engine_of
from npulab.compiler.directives.streams import StreamEngine
from npulab.compiler.graph.disjoint import DisjointSets


@dataclass(eq=False)
class Partition:
    engine: StreamEngine
    label: str | None
    jobs: list[Job] = field(default_factory=list)
    predecessors: dict["Partition", None] = field(default_factory=dict)
    successors: dict["Partition", None] = field(default_factory=dict)


def find_partitions(jobs: Jobs, labels: Mapping[Job, str]) -> list[Partition]:
    """The partitions, in a topological order. An edge between two leads to a later stage, so no cycle can form."""
    kind = {job: (engine_of(job), labels.get(job)) for job in jobs.order}
    stage: dict[Job, int] = {}
    sets = DisjointSets[Job]()
    for job in jobs.order:
        stage[job] = max((stage[need] + (kind[need] != kind[job]) for need in jobs.needs[job]), default=0)
        sets.join(job, (need for need in jobs.needs[job] if stage[need] == stage[job]))
    _join_successors(jobs, kind, stage, sets)

    partitions: dict[Job, Partition] = {}
    for job in sorted(jobs.order, key=stage.__getitem__):
        own = partitions.setdefault(sets.find(job), Partition(*kind[job]))
        own.jobs.append(job)
        for earlier in (partitions[sets.find(need)] for need in jobs.needs[job]):
            if earlier is not own:
                own.predecessors[earlier] = earlier.successors[own] = None
    return list(partitions.values())


def _join_successors(jobs: Jobs, kind: Mapping[Job, Hashable], stage: dict[Job, int], sets: DisjointSets[Job]) -> None:
    """A set of jobs whose nearest successors are all of its own kind moves to their stage, and joins them."""
    members: defaultdict[Job, list[Job]] = defaultdict(list)
    for job in sorted(jobs.order, key=stage.__getitem__, reverse=True):
        members[sets.find(job)].append(job)
    for root, own in members.items():
        successors = [later for job in own for later in jobs.needed_by[job] if stage[later] > stage[root]]
        following = min(map(stage.__getitem__, successors), default=stage[root])
        nearest = [later for later in successors if stage[later] == following]
        if all(kind[later] == kind[root] for later in nearest):
            stage.update(dict.fromkeys(own, following))
            sets.join(root, nearest)
