"""Cuts a graph at its waists: the jobs beside which nothing else can run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from npulab.compiler.build.jobs.job import Job, Jobs


def find_sections(jobs: Jobs, pinned: Collection[Job]) -> Iterator[Jobs]:
    """What lies between each two waists, with only the needs among its own jobs.

    Waists run on the main stream, so each section starts and ends there, and its time depends on no other section.
    A job that is `pinned` to another stream is therefore no waist.
    """
    waists = _waists(jobs).difference(pinned)
    for is_waist, run in groupby(jobs.order, key=waists.__contains__):
        if not is_waist:
            yield _section(jobs, tuple(run))


def _waists(jobs: Jobs) -> set[Job]:
    """The jobs that all earlier jobs lead to, and that lead to all later ones.

    All earlier jobs lead to a waist if none has its first successor beyond it, and likewise for the later ones.
    """
    position, count = {job: index for index, job in enumerate(jobs.order)}, len(jobs.order)
    first_successors = (min(map(position.__getitem__, jobs.needed_by[job]), default=count) for job in jobs.order)
    last_needs = (max(map(position.__getitem__, jobs.needs[job]), default=-1) for job in reversed(jobs.order))
    reach_forward = list(accumulate(first_successors, max, initial=0))
    reach_back = list(accumulate(last_needs, min, initial=count))[::-1]
    return {job for job, index in position.items() if reach_forward[index] <= index <= reach_back[index + 1]}


def _section(jobs: Jobs, order: Sequence[Job]) -> Jobs:
    inside = set(order)
    needs = {job: tuple(need for need in jobs.needs[job] if need in inside) for job in order}
    return replace(jobs, order=tuple(order), needs=needs)
