"""Gives every value its bytes: `blocks`, `lifetimes`, `packing` into `arenas`, and then `regions` and `operands`.

Over a limit, time is traded for memory: a `serial` or `low_memory_order` is packed, and scheduled again.
"""

from dataclasses import dataclass, replace

from npulab.compiler.build.jobs.job import Job, Jobs
from npulab.compiler.build.memory.arenas import Arena, pack_arena
from npulab.compiler.build.memory.fit import spare_hbm
from npulab.compiler.build.memory.lifetimes import Peak, find_peak
from npulab.compiler.build.memory.low_memory_order import depth_first, frees_first
from npulab.compiler.build.memory.operands import MemoryPlan
from npulab.compiler.build.memory.packing import Packing
from npulab.compiler.build.memory.regions import activation_buffers, plan_memory, reserved_bytes
from npulab.compiler.build.memory.serial import Serial, with_reuse_edges
from npulab.compiler.build.schedule import fastest_schedule
from npulab.compiler.build.schedule.evaluate import Evaluator
from npulab.compiler.build.schedule.events import Schedule
from npulab.compiler.options import BuildOptions, MemoryLimit, MemoryPolicy, StreamPolicy
from npulab.simulator.errors import InputError, some
from npulab.simulator.hardware.device import Device
from npulab.simulator.units import format_bytes

DEFAULT_LIMIT = MemoryLimit(ratio=1.25)


@dataclass
class MemoryLimitError(InputError):
    limit: int
    need: int
    peak: Peak
    advice: str

    def __str__(self) -> str:
        live = sorted(self.peak.live, key=lambda value: -value.type.nbytes)
        listed = some((f"{value.name!r}, {value.type}, {format_bytes(value.type.nbytes)}" for value in live), "\n    ")
        return (
            f"the activations need {format_bytes(self.need)}, which is {format_bytes(self.need - self.limit)} "
            f"more than the limit of {format_bytes(self.limit)}\n"
            f"  live at their peak, at node {self.peak.node!r}:\n    {listed}\n  {self.advice}"
        )


@dataclass(frozen=True)
class Plan:
    schedule: Schedule
    activations: Arena
    shortfall: MemoryLimitError | None = None
    """Set if no plan keeps to the user's limit. This one is then the smallest that was found."""

    @property
    def size(self) -> int:
        return self.activations.packing.size


def plan_to_fit(jobs: Jobs, fastest: Schedule, device: Device, options: BuildOptions) -> tuple[Plan, MemoryPlan]:
    """A memory plan within the user's limit or, if that is too much for the device, within what the device has left.

    It comes with the schedule under which it holds, which is `fastest` unless that needs too much.
    """
    plan = _within_limit(jobs, fastest, device, options)
    memory = plan_memory(jobs, plan.schedule, plan.activations, device, options)
    room = plan.size + spare_hbm(memory, device)
    if 0 < room < plan.size and options.memory is MemoryPolicy.PACKED and not plan.shortfall:
        limit = MemoryLimit(room + reserved_bytes(jobs, plan.schedule, device, options))
        smaller = _within_limit(jobs, fastest, device, replace(options, memory_limit=limit))
        if not smaller.shortfall:  # the device has its own error
            return smaller, plan_memory(jobs, smaller.schedule, smaller.activations, device, options)
    return plan, memory


def _within_limit(jobs: Jobs, schedule: Schedule, device: Device, options: BuildOptions) -> Plan:
    limit = options.memory_limit or (DEFAULT_LIMIT if options.streams is StreamPolicy.AUTO else MemoryLimit())
    if limit == MemoryLimit():
        return _placed(jobs, schedule, device, options)
    # The schedule is chosen for packed memory, so that memory policies can be compared on one schedule.
    plan, allowed = _packed_within(limit, jobs, schedule, device, replace(options, memory=MemoryPolicy.PACKED))
    advice = "try a smaller batch or --precision fp16"
    if options.memory is not MemoryPolicy.PACKED:
        plan, advice = _placed(jobs, plan.schedule, device, options), "try --memory packed"
    if options.memory_limit and (need := plan.size + reserved_bytes(jobs, plan.schedule, device, options)) > allowed:
        return replace(plan, shortfall=MemoryLimitError(allowed, need, plan.activations.peak, advice))
    return plan


def _placed(jobs: Jobs, schedule: Schedule, device: Device, options: BuildOptions) -> Plan:
    return Plan(schedule, pack_arena(activation_buffers(jobs, schedule, device, options), schedule, options))


def _packed_within(
    limit: MemoryLimit, jobs: Jobs, schedule: Schedule, device: Device, options: BuildOptions
) -> tuple[Plan, int]:
    """The best plan that was found, and the limit in bytes."""
    plan, reserved = _placed(jobs, schedule, device, options), reserved_bytes(jobs, schedule, device, options)
    allowed = limit.size or 0
    if limit.ratio is not None:
        allowed = int(limit.ratio * Serial(jobs.order, plan.activations.buffers).peak) + reserved
    if plan.size > (size := max(0, allowed - reserved)):
        squeezed = _squeezed(jobs, plan, size, device, options)
        plan = min(squeezed, _placed(jobs, squeezed.schedule, device, options), key=lambda each: each.size)
    return plan, allowed


def _squeezed(jobs: Jobs, fastest: Plan, size: int, device: Device, options: BuildOptions) -> Plan:
    """The fastest plan of at most `size` bytes, or else the smallest that was found."""
    plans = [
        fastest,
        *(_keeping(jobs, *found, device, options) for found in _serial_packings(jobs, fastest, size, options)),
    ]
    if options.streams is StreamPolicy.AUTO:
        baseline = fastest_schedule(jobs, device, replace(options, streams=StreamPolicy.ENGINE))
        plans.append(_placed(jobs, baseline, device, options))
    if fitting := [plan for plan in plans if plan.size <= size]:
        evaluator = Evaluator(jobs, device, options)
        return min(fitting, key=lambda plan: (evaluator.duration(plan.schedule), plan.schedule.streams))
    return min(plans, key=lambda plan: plan.size)


def _serial_packings(jobs: Jobs, fastest: Plan, size: int, options: BuildOptions) -> list[tuple[Serial, Packing]]:
    """In the fastest schedule's order and in the graph's, where they fit. Failing both, in one made for memory."""
    buffers = fastest.activations.buffers
    orders = dict.fromkeys(
        [tuple(entry for entry in fastest.schedule.plan.order if isinstance(entry, Job)), jobs.order]
    )
    given = [Serial(order, buffers) for order in orders]
    packed = [(serial, serial.pack(size, options.effort)) for serial in given if serial.peak <= size]
    if fitting := [(serial, packing) for serial, packing in packed if packing.size <= size]:
        return fitting
    low_memory = (
        Serial(frees_first(jobs, buffers, order), buffers) for order in (jobs.order, depth_first(jobs, buffers))
    )
    lowest = min(*given, *low_memory, key=lambda serial: serial.peak)
    return [(lowest, lowest.pack(size, options.effort))]


def _keeping(jobs: Jobs, serial: Serial, packing: Packing, device: Device, options: BuildOptions) -> Plan:
    """The fastest plan under which `packing` holds."""
    ordered = replace(jobs, order=tuple(serial.order), needs=with_reuse_edges(jobs, serial, packing))
    schedule = fastest_schedule(ordered, device, options)
    buffers = activation_buffers(jobs, schedule, device, options)
    offset_of = {next(iter(each.parts)): offset for each, offset in zip(serial.buffers, packing.offsets, strict=True)}
    kept = Packing([offset_of[next(iter(buffer.parts))] for buffer in buffers], packing.size)
    return Plan(schedule, Arena(buffers, kept, find_peak(buffers, schedule)))
