"""What makes one run differ from the ideal one: jitter, a slow source of input, and faults that can be replayed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from npulab.simulator.errors import InputError, some


@dataclass(frozen=True)
class Conditions:
    jitter: int | None = None
    """A seed. Each task is stretched by a random factor of at least 1, so that other interleavings occur."""
    slow_ranks: Mapping[int, float] = field(default_factory=dict)
    """How many times longer a rank's kernels take."""
    slow_links: Mapping[frozenset[int], float] = field(default_factory=dict)
    """How many times longer bytes take between two ranks."""
    input_interval_ns: int = 0
    """How long the host takes to make a batch."""
    lost_notifies: frozenset[tuple[int, str]] = frozenset()
    """The (rank, name) of each notify whose records never arrive."""


IDEAL = Conditions()

FAULT_FORMS = "slow-rank:RANK:FACTOR, slow-link:RANK-RANK:FACTOR or lost-notify:RANK:NAME"
MAX_SLOWDOWN = 1_000_000
MIN_INPUT_RATE = 1e-3
"""Any slower, and a long run would overflow the trace's 64 bits of nanoseconds."""


def input_interval(rate: float | None) -> int:
    """From batches a second, or None for a host that is never late."""
    if rate is None:
        return 0
    if not rate >= MIN_INPUT_RATE:
        raise InputError(f"the input rate must be at least {MIN_INPUT_RATE} batches a second, got {rate}")
    return round(1e9 / rate)


def with_faults(conditions: Conditions, faults: Iterable[str], notifies: Sequence[Collection[str]]) -> Conditions:
    """Add faults as the user writes them. `notifies` holds the names of those that each rank records."""
    for fault in faults:
        try:
            conditions = _with_fault(conditions, fault, notifies)
        except ValueError:
            factors = f"a factor from 1 to {MAX_SLOWDOWN:,}"
            raise InputError(f"cannot read the fault {fault!r}; write {FAULT_FORMS}, with {factors}") from None
    return conditions


def _with_fault(conditions: Conditions, fault: str, notifies: Sequence[Collection[str]]) -> Conditions:
    def rank(text: str) -> int:
        if int(text) not in range(len(notifies)):
            raise InputError(f"the fault {fault!r} names rank {int(text)}, but there are {len(notifies)} rank(s)")
        return int(text)

    match [part.strip() for part in fault.split(":", 2)]:
        case ["slow-rank", victim, factor]:
            return replace(conditions, slow_ranks={**conditions.slow_ranks, rank(victim): _slowdown(factor)})
        case ["slow-link", ends, factor] if len(pair := frozenset(map(rank, ends.split("-", 1)))) == 2:
            return replace(conditions, slow_links={**conditions.slow_links, pair: _slowdown(factor)})
        case ["lost-notify", victim, name]:
            if name not in (known := notifies[rank(victim)]):
                raise InputError(f"rank {victim} records no notify {name!r}; it records {some(map(repr, known))}")
            return replace(conditions, lost_notifies=conditions.lost_notifies | {(rank(victim), name)})
    raise ValueError(fault)


def _slowdown(text: str) -> float:
    if not 1 <= float(text) <= MAX_SLOWDOWN:
        raise ValueError(text)
    return float(text)
