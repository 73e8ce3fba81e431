"""Trades time for memory, until the activations keep to a limit.

Memory is packed as if one stream ran the jobs in some order. Each reuse of bytes then becomes an edge, so that any
schedule of the jobs with those edges can keep that packing. Bytes rest for as long as the limit allows before they are
used again, which leaves the streams free to run ahead.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from npulab.compiler.build.arenas import Arena, pack_arena
from npulab.compiler.build.auto import fastest_schedule
from npulab.compiler.build.events import Schedule
from npulab.compiler.build.jobs import Job, Jobs
from npulab.compiler.build.lean import depth_first, frees_first
from npulab.compiler.build.lifetimes import Buffer, Peak, find_peak
from npulab.compiler.build.memory import activation_buffers, reserved_bytes
from npulab.compiler.build.packing import Packing, Request, pack, peak_load
from npulab.compiler.build.trials import Trials
from npulab.compiler.options import BuildOptions, MemoryLimit, MemoryPolicy, StreamPolicy
from npulab.compiler.stages import Observer, unobserved
from npulab.simulator.device import Device
from npulab.simulator.errors import InputError, some
from npulab.simulator.units import format_bytes

DEFAULT_LIMIT = MemoryLimit(ratio=1.25)
LONGEST_REST = 256
"""In positions of the order. Streams gain little from more, and packing gets harder."""
LOADS = (1.0, 0.9, 0.75, 0.5)
"""How much of the room between an order's peak and the limit resting bytes may fill. No packing is perfect."""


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


def plan_within_limit(jobs: Jobs, device: Device, options: BuildOptions, observe: Observer = unobserved) -> Plan:
    """The schedule is chosen for packed memory, so that memory policies can be compared on one schedule."""
    limit = options.memory_limit or (DEFAULT_LIMIT if options.streams is StreamPolicy.AUTO else MemoryLimit())
    packed = replace(options, memory=MemoryPolicy.PACKED)
    schedule = fastest_schedule(jobs, device, options)
    observe("streams", schedule)
    if limit.size is None and limit.ratio is None:
        return Plan(schedule, pack_arena(activation_buffers(jobs, schedule, device, options), schedule, options))
    buffers, reserved = (
        activation_buffers(jobs, schedule, device, packed),
        reserved_bytes(jobs, schedule, device, packed),
    )
    most = (limit.size or 0) if limit.ratio is None else int(limit.ratio * _Serial(jobs.order, buffers).peak) + reserved
    size = max(0, most - reserved)

    plan = Plan(schedule, pack_arena(buffers, schedule, packed))
    squeezed = plan.size > size
    if squeezed:
        plan = _squeezed(jobs, plan, size, device, packed)
    if squeezed or options != packed:
        buffers = activation_buffers(jobs, plan.schedule, device, options)  # unshared does nothing in place
        afresh = Plan(plan.schedule, pack_arena(buffers, plan.schedule, options))
        plan = plan if options == packed and plan.size <= afresh.size else afresh
    if options.memory_limit and (need := plan.size + reserved_bytes(jobs, plan.schedule, device, options)) > most:
        advice = "try a smaller batch or --precision fp16" if options == packed else "try --memory packed"
        return replace(plan, shortfall=MemoryLimitError(most, need, plan.activations.peak, advice))
    return plan


class _Serial:
    """Buffers as they live when one stream runs the jobs in `order`."""

    def __init__(self, order: Sequence[Job], buffers: Sequence[Buffer]) -> None:
        position = {job: index for index, job in enumerate(order)}
        lives = {
            buffer: (min(map(position.__getitem__, buffer.writers)), max(map(position.__getitem__, buffer.users)))
            for buffer in buffers
        }
        self.order = order
        self.buffers = sorted(buffers, key=lambda buffer: lives[buffer][0])
        self.requests = [Request.on_one_stream(buffer.size, *lives[buffer]) for buffer in self.buffers]

    @cached_property
    def peak(self) -> int:
        return peak_load(self.requests)

    def pack(self, size: int, effort: int) -> Packing:
        """With as much rest as still fits in `size`."""
        for share in LOADS if self.peak < size else ():
            packing = pack(self._rested(self.peak + share * (size - self.peak)), MemoryPolicy.PACKED, 0, enough=size)
            if packing.size <= size:
                return packing
        return pack(self.requests, MemoryPolicy.PACKED, effort, enough=size)

    def _rested(self, load: float) -> list[Request]:
        """Each request goes on after its last use until its bytes are wanted, the longest at rest being taken first."""
        requests, held = list(self.requests), 0
        by_death = deque(sorted(range(len(requests)), key=lambda index: requests[index].last))

        def release(position: int) -> int:
            old = requests[index := by_death.popleft()]
            requests[index] = Request.on_one_stream(old.size, old.first, min(position - 1, old.last + LONGEST_REST))
            return old.size

        for new in self.requests:
            held += new.size
            while held > load and by_death and requests[by_death[0]].last < new.first:
                held -= release(new.first)
        while by_death:
            release(len(self.order))
        return requests


def _squeezed(jobs: Jobs, fastest: Plan, size: int, device: Device, options: BuildOptions) -> Plan:
    """The fastest plan of at most `size` bytes, or else the smallest that was found."""
    plans = [
        fastest,
        *(_keeping(jobs, *found, device, options) for found in _serial_packings(jobs, fastest, size, options)),
    ]
    if options.streams is StreamPolicy.AUTO:
        baseline = fastest_schedule(jobs, device, replace(options, streams=StreamPolicy.ENGINE))
        plans.append(Plan(baseline, pack_arena(activation_buffers(jobs, baseline, device, options), baseline, options)))
    if fitting := [plan for plan in plans if plan.size <= size]:
        trials = Trials(jobs, device, options)
        return min(fitting, key=lambda plan: (trials.duration(plan.schedule), plan.schedule.streams))
    return min(plans, key=lambda plan: plan.size)


def _serial_packings(jobs: Jobs, fastest: Plan, size: int, options: BuildOptions) -> list[tuple[_Serial, Packing]]:
    """In the fastest schedule's order and in the graph's, where they fit. Failing both, in one made for memory."""
    buffers = fastest.activations.buffers
    orders = dict.fromkeys(
        [tuple(entry for entry in fastest.schedule.plan.order if isinstance(entry, Job)), jobs.order]
    )
    given = [_Serial(order, buffers) for order in orders]
    packed = [(serial, serial.pack(size, options.effort)) for serial in given if serial.peak <= size]
    if fitting := [(serial, packing) for serial, packing in packed if packing.size <= size]:
        return fitting
    lean = (_Serial(frees_first(jobs, buffers, order), buffers) for order in (jobs.order, depth_first(jobs, buffers)))
    leanest = min(*given, *lean, key=lambda serial: serial.peak)
    return [(leanest, leanest.pack(size, options.effort))]


def _keeping(jobs: Jobs, serial: _Serial, packing: Packing, device: Device, options: BuildOptions) -> Plan:
    """The fastest plan under which `packing` holds."""
    ordered = replace(jobs, order=tuple(serial.order), needs=_with_reuse_edges(jobs, serial, packing))
    schedule = fastest_schedule(ordered, device, options)
    buffers = activation_buffers(jobs, schedule, device, options)
    offset_of = {next(iter(each.parts)): offset for each, offset in zip(serial.buffers, packing.offsets, strict=True)}
    kept = Packing([offset_of[next(iter(buffer.parts))] for buffer in buffers], packing.size)
    return Plan(schedule, Arena(buffers, kept, find_peak(buffers, schedule)))


def _with_reuse_edges(jobs: Jobs, serial: _Serial, packing: Packing) -> dict[Job, tuple[Job, ...]]:
    """A buffer's writers follow all who used the last tenants of its bytes."""
    needs = {job: dict.fromkeys(jobs.needs[job]) for job in jobs.order}
    starts = [0]
    tenants: list[Buffer | None] = [None]
    for buffer, start in zip(serial.buffers, packing.offsets, strict=True):
        first, end = bisect_right(starts, start) - 1, start + buffer.size
        last, beyond = bisect_left(starts, end), bisect_right(starts, end)
        earlier = dict.fromkeys(user for tenant in tenants[first:last] if tenant for user in tenant.users)
        for writer in buffer.writers:
            needs[writer] |= earlier
        kept = bisect_left(starts, start)
        starts[kept:beyond], tenants[kept:beyond] = [start, end], [buffer, tenants[beyond - 1]]
    return {job: tuple(earlier) for job, earlier in needs.items()}
