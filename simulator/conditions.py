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
MAX_SLOWDOWN = 1e6


def with_faults(conditions: Conditions, faults: Iterable[str], notifies: Sequence[Collection[str]]) -> Conditions:
    """Add faults as the user writes them. `notifies` holds the names of those that each rank records."""
    slow_ranks, slow_links, lost = {}, {}, set()
    for fault in faults:

        def rank(text: str, fault: str = fault) -> int:
            if int(text) not in range(len(notifies)):
                raise InputError(f"the fault {fault!r} names rank {int(text)}, but there are {len(notifies)} rank(s)")
            return int(text)

        try:
            match [part.strip() for part in fault.split(":", 2)]:
                case ["slow-rank", victim, factor]:
                    slow_ranks[rank(victim)] = _slowdown(factor)
                case ["slow-link", ends, factor] if len(pair := frozenset(map(rank, ends.split("-")))) == 2:
                    slow_links[pair] = _slowdown(factor)
                case ["lost-notify", victim, name]:
                    if name not in (known := notifies[rank(victim)]):
                        raise InputError(
                            f"rank {victim} records no notify {name!r}; it records {some(map(repr, known))}"
                        )
                    lost.add((rank(victim), name))
                case _:
                    raise ValueError(fault)
        except ValueError:
            raise InputError(
                f"cannot read the fault {fault!r}; write {FAULT_FORMS}, with a factor of at least 1"
            ) from None
    return replace(conditions, slow_ranks=slow_ranks, slow_links=slow_links, lost_notifies=frozenset(lost))


def _slowdown(text: str) -> float:
    if not 1 <= float(text) <= MAX_SLOWDOWN:
        raise ValueError(text)
    return float(text)
