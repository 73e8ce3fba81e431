"""An evolutionary search for the order in which to stack requests.

A candidate is a bias for each request. It is decoded like a skyline: the request that would rest lowest goes next, and
the bias settles ties, or if it is large, holds a request back. NumPy decodes a whole generation at once.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from npulab.simulator.program.tensors import Array

WORK = 200_000_000
"""How many elements each unit of effort lets the decoder pass over."""
PATIENCE = 5
PROGRESS = 0.002
EFFORT_OF_A_RESTART = 12
OFFSPRING = 64
STEP_WORK = 12_000
"""What one step of decoding costs beside its elements, in elements."""
GRAINS = 1024
"""Sizes are scaled so that the bound is this many, and a bias below 1 does little more than settle ties."""
MUTATIONS = 4
CROSSING = 0.6
MIRRORING = 0.03
HOLDING_BACK = 0.03


def search_orders(sizes: Array, lives: Array, conflicts: Sequence[Array], bound: int, effort: int) -> Iterator[Array]:
    """The requests from the bottom of a stack up, for each population's best. `lives` holds their firsts and lasts."""
    generations = effort * WORK // (len(sizes) * (OFFSPRING * len(sizes) + STEP_WORK))
    if not generations:
        return
    rng, skyline = np.random.default_rng(0), _Skyline(sizes * (GRAINS / bound), conflicts)
    first, last = lives
    # How many requests begin while each is live: a length that does not depend on the unit of time.
    spans = np.searchsorted(first, last, side="right") - np.searchsorted(first, first)
    kept = int(np.clip(generations // 8, 8, 2 * OFFSPRING))  # a larger population converges later, and lower
    # A population that has stopped gaining gives way to another. With little effort that ends the search, since the
    # bound is often out of reach.
    for _ in range(1 + effort // EFFORT_OF_A_RESTART):
        best, least, gained = np.full(len(sizes), np.inf), np.inf, 0
        for generation, (tops, excess) in enumerate(islice(_evolve(skyline, spans, kept, rng), generations)):
            best, generations = min(best, tops, key=np.max), generations - 1
            if excess < least * (1 - PROGRESS):
                least, gained = excess, generation
            if generation - gained > min(effort, EFFORT_OF_A_RESTART) * PATIENCE or excess < 1e-2:
                break
        yield np.argsort(best - skyline.sizes, kind="stable")
        if not generations:
            return


def _evolve(skyline: "_Skyline", spans: Array, kept: int, rng: np.random.Generator) -> Iterator[tuple[Array, float]]:
    """Yield each generation's lowest stack, as the tops of its requests, and the least excess so far."""
    weights = rng.random((3, OFFSPRING, 1))
    priority = 2 * weights[0] * np.log(spans) + weights[1] * np.log(skyline.sizes)
    offspring = _ranks(-priority - 0.3 * weights[2] * rng.standard_normal((OFFSPRING, len(spans))))
    biases, tops = offspring[:0], offspring[:0]
    while True:
        new_tops = skyline.tops(offspring)
        # Judged by all that sticks out above the bound, and not by the highest point alone, small gains count.
        biases, tops = np.concatenate([offspring, biases]), np.concatenate([new_tops, tops])
        excess, fittest = np.unique((np.maximum(tops - GRAINS, 0) * spans).sum(1), return_index=True)
        biases, tops = biases[fittest[:kept]], tops[fittest[:kept]]
        yield new_tops[new_tops.max(1).argmin()], excess[0]
        offspring = _breed(biases, tops, rng)


class _Skyline:
    def __init__(self, sizes: Array, conflicts: Sequence[Array]) -> None:
        self.sizes = sizes.astype(np.float32)
        # Added to a request's top, its row gives the least floor of each other: its top, none, or for itself, done.
        self._lifts = np.full((len(sizes), len(sizes)), -np.inf, np.float32)
        for request, others in enumerate(conflicts):
            self._lifts[request, others] = 0
        np.fill_diagonal(self._lifts, np.inf)

    def tops(self, biases: Array) -> Array:
        floors, tops, scratch = np.zeros_like(biases), np.empty_like(biases), np.empty_like(biases)
        candidates = np.arange(len(biases))
        for _ in self.sizes:
            chosen = np.add(floors, biases, out=scratch).argmin(1)
            tops[candidates, chosen] = top = floors[candidates, chosen] + self.sizes[chosen]
            self._lifts.take(chosen, 0, out=scratch, mode="clip")
            scratch += top[:, None]
            np.maximum(floors, scratch, out=floors)
        return tops


def _breed(biases: Array, tops: Array, rng: np.random.Generator) -> Array:
    """The next generation, by mutation and crossover of `biases`, which are listed fittest first."""
    shape = OFFSPRING, biases.shape[1]

    def some(share: float | Array, columns: int = 1) -> Array:
        return rng.random((OFFSPRING, columns)) < share

    parents = (rng.random(OFFSPRING) ** 2 * len(biases)).astype(int)
    # Upside down, a stack settles again from its other side.
    offspring = np.where(some(MIRRORING), _ranks(-tops[parents]), biases[parents])
    fresh = rng.random(shape) + some(HOLDING_BACK, shape[1]) * rng.exponential(GRAINS / 30, shape)
    offspring = np.where(some(MUTATIONS / shape[1] * rng.exponential(size=(OFFSPRING, 1)), shape[1]), fresh, offspring)
    # Requests are listed by time, so one cut joins the start of one stack to the end of another.
    crossed = some(CROSSING) & ((np.arange(shape[1]) < rng.integers(shape[1], size=(OFFSPRING, 1))) ^ some(0.5))
    return np.where(crossed, biases[rng.integers(len(biases), size=OFFSPRING)], offspring).astype(np.float32)


def _ranks(keys: Array) -> Array:
    ranks: Array = keys.argsort(1, kind="stable").argsort(1, kind="stable") / keys.shape[1]
    return ranks.astype(np.float32)
