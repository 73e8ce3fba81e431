"""What the `[streams]` directives ask for each job."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.directives.section import assign
from npulab.compiler.directives.streams import Attachment, StreamDirectives, StreamEngine, Unsupported
from npulab.simulator.errors import InputError
from npulab.simulator.program.work import Engine

Choice = TypeVar("Choice")

_STREAM_ENGINES = {
    Engine.CUBE: StreamEngine.AI_CORE,
    Engine.VECTOR: StreamEngine.AI_CORE,
    Engine.COLLECTIVE: StreamEngine.COLLECTIVE,
    Engine.CPU: StreamEngine.CPU,
    Engine.COPY: StreamEngine.COPY,
}


def engine_of(job: Job) -> StreamEngine:
    return _STREAM_ENGINES[job.demand.engine]


@dataclass(frozen=True)
class StreamRequests:
    """A job has at most one of a label, a side stream, a group and a leader, which outrank each other in that order."""

    labels: Mapping[Job, str] = field(default_factory=dict)
    attached: Mapping[Job, Attachment] = field(default_factory=dict)
    groups: Mapping[Job, str] = field(default_factory=dict)
    leaders: Mapping[Job, Job] = field(default_factory=dict)
    """For a job that stays with its only producer, that producer."""
    forced: Collection[Job] = ()
    together: Mapping[Job, str] = field(default_factory=dict)
    scopes: Mapping[Job, str] = field(default_factory=dict)
    """The super kernel of each member that can be fused."""


def read_stream_requests(jobs: Jobs, directives: StreamDirectives) -> StreamRequests:
    names = {job: (job.name, *job.node.origin.nodes) for job in jobs.order}
    placed: set[Job] = set()

    def matched(choices: Mapping[str, Choice], key: str) -> dict[Job, Choice]:
        return assign(choices, names, f"streams.{key}")

    def claimed(choices: Mapping[str, Choice], key: str) -> dict[Job, Choice]:
        chosen = {job: choice for job, choice in matched(choices, key).items() if job not in placed}
        placed.update(chosen)
        return chosen

    return StreamRequests(
        labels=claimed(directives.labels, "labels"),
        attached=claimed(directives.attached, "attached"),
        groups=claimed(directives.groups, "groups"),
        leaders=_leaders(claimed(dict.fromkeys(directives.with_producer), "with_producer"), jobs),
        forced=matched(dict.fromkeys(directives.force_attach), "force_attach"),
        together=matched(directives.together, "together"),
        scopes=_fusible(matched(directives.super_kernels, "super_kernels"), directives.unsupported),
    )


def _leaders(followers: Collection[Job], jobs: Jobs) -> dict[Job, Job]:
    leaders = {}
    for job in followers:
        producers = [producer for value in job.node.inputs if (producer := jobs.producer(value))]
        if len(set(producers)) == 1:
            leaders[job] = producers[0]
    return leaders


def _fusible(scopes: Mapping[Job, str], policy: Unsupported) -> dict[Job, str]:
    unsupported = [job for job in scopes if engine_of(job) is not StreamEngine.AI_CORE]
    if unsupported and policy is Unsupported.ABORT:
        job = unsupported[0]
        raise InputError(
            f"the super kernel {scopes[job]!r} cannot hold {job.name!r}, which runs on the {job.demand.engine} engine; "
            'leave it out, or set streams.unsupported to "cut" or "bypass"'
        )
    bypassed = {scopes[job] for job in unsupported if policy is Unsupported.BYPASS}
    return {
        job: scope for job, scope in scopes.items() if engine_of(job) is StreamEngine.AI_CORE and scope not in bypassed
    }
