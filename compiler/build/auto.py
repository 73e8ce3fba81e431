"""Chooses the schedule. `auto` drafts several and lets the simulator judge them."""

from collections.abc import Iterator

from npulab.compiler.build.bundles import lay_out
from npulab.compiler.build.events import Schedule, insert_events
from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.build.lists import critical_path_first, list_schedule
from npulab.compiler.build.marks import place_marks
from npulab.compiler.build.streams import StreamPlan, engine_streams, single_stream
from npulab.compiler.build.tasks import job_task
from npulab.compiler.options import BuildOptions, StreamPolicy
from npulab.simulator.chip import Chip, LoadedProgram
from npulab.simulator.device import Device, Pool
from npulab.simulator.memory import Allocation
from npulab.simulator.replay import Launch, simulate
from npulab.simulator.tasks import Operand, Program, Region, Role, Task, home_rank

WIDTH = 4
"""The most streams that a draft uses for kernels."""
WORTHWHILE = 0.998
"""A later draft must beat an earlier one by this factor, since more streams cost memory."""


def fastest_schedule(jobs: Jobs, device: Device, options: BuildOptions) -> Schedule:
    if options.streams is StreamPolicy.ENGINE:
        return insert_events(place_marks(jobs, engine_streams(jobs), options), minimal=False)
    plans = [single_stream(jobs)]
    if options.streams is StreamPolicy.AUTO:
        for plan in _drafts(jobs, device):
            if any(plan.stream.values()) and plan not in plans:
                plans.append(plan)
    best, *others = (insert_events(place_marks(jobs, plan, options)) for plan in plans)
    if not others:
        return best
    trial = _Trial(jobs, device)
    shortest = trial.duration(best)
    for schedule in others:
        fits = not device.excess({"streams": schedule.streams, "events": schedule.events})
        if fits and (duration := trial.duration(schedule)) < shortest * WORTHWHILE:
            best, shortest = schedule, duration
    return best


def _drafts(jobs: Jobs, device: Device) -> Iterator[StreamPlan]:
    yield engine_streams(jobs)
    yield list_schedule(jobs, jobs.order, device, WIDTH)
    yield list_schedule(jobs, critical_path_first(jobs), device, WIDTH)


class _Trial:
    """Times a schedule on one rank whose peers keep pace. No memory is planned yet, so every address is 0."""

    def __init__(self, jobs: Jobs, device: Device) -> None:
        self._tasks: dict[Job, Task] = {
            job: job_task(job, lambda value: Operand(0, 0, value.type, "")) for job in jobs.order
        }
        self._chip = Chip(device, home_rank(self._tasks.values()))

    def duration(self, schedule: Schedule) -> float:
        bundles = lay_out(schedule, lambda entry: [self._tasks[entry]] if isinstance(entry, Job) else [])
        streams = tuple(tuple(task for bundle in stream for task in bundle) for stream in bundles)
        program = Program((Region("", Role.ACTIVATIONS, Pool.HBM, 0),), streams)
        return simulate([Launch(LoadedProgram(self._chip, program, (Allocation(Pool.HBM, 0, 0),)))]).recorder.end
