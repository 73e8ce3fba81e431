"""Pipeline schedules: the order in which each stage takes its turns. Transfers and stashes are derived afterwards.

A model is cut into chunks, and chunk c lies on stage c % stages. Every chunk takes the micro-batches in their order.
"""

from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, pairwise
from typing import NamedTuple

from npulab.simulator.errors import InputError, nearest_multiples
from npulab.simulator.program.scope import Leg


class ScheduleKind(StrEnum):
    ONE_F_ONE_B = "1f1b"
    GPIPE = "gpipe"
    ZERO_BUBBLE = "zero-bubble"


class Turn(NamedTuple):
    chunk: int
    micro_batch: int
    leg: Leg


@dataclass(frozen=True)
class PipelineSchedule:
    stages: int = 1
    micro_batches: int = 1
    virtual_stages: int = 1
    """The chunks on each stage."""
    kind: ScheduleKind = ScheduleKind.ONE_F_ONE_B

    def __post_init__(self) -> None:
        stages, count = self.stages, self.micro_batches
        if self.virtual_stages > 1 and count % stages:
            nearest = nearest_multiples(count, stages)
            raise InputError(
                f"--virtual-stages takes the micro-batches in rounds of {stages}, one for each stage, but a rank has "
                f"{count}; choose --micro-batch or the batch so that it has {nearest}"
            )

    @property
    def chunks(self) -> int:
        return self.stages * self.virtual_stages

    def turns(self, stage: int) -> list[Turn]:
        """A stage runs some forward passes ahead, and then alternates."""
        own = range(stage, self.chunks, self.stages)
        forwards, backwards = self._in_rounds(own, Leg.FORWARD), self._in_rounds(own[::-1], Leg.BACKWARD)
        ahead = min(self._lead(stage), len(forwards))
        steady = chain.from_iterable(zip(forwards[ahead:], backwards, strict=False))
        turns = [*forwards[:ahead], *steady, *backwards[len(backwards) - ahead :]]
        if self.kind is ScheduleKind.ZERO_BUBBLE:
            turns = _with_weight_gradients(turns, delay=stage)
        return _joined(turns, self.chunks - 1)

    def _in_rounds(self, chunks: range, leg: Leg) -> list[Turn]:
        """One micro-batch for each stage goes through a chunk, and then through the next."""
        count = self.micro_batches
        rounds = (range(first, min(first + self.stages, count)) for first in range(0, count, self.stages))
        return [Turn(chunk, micro_batch, leg) for each in rounds for chunk in chunks for micro_batch in each]

    def _lead(self, stage: int) -> int:
        """GPipe runs all forward passes ahead, and 1F1B as many as fill the time until the first gradient is back."""
        if self.kind is ScheduleKind.GPIPE:
            return self.micro_batches * self.virtual_stages
        behind = self.stages - stage - 1
        return behind if self.virtual_stages == 1 else 2 * behind + self.chunks - self.stages


def _with_weight_gradients(turns: list[Turn], delay: int) -> list[Turn]:
    """ZB-H1: a backward pass leaves its weights' gradients for `delay` passes later, where they fill the last waits."""
    result, put_off = list[Turn](), list[Turn]()
    for turn in turns:
        result.append(turn)
        if turn.leg is Leg.BACKWARD:
            put_off.append(turn._replace(leg=Leg.WEIGHTS))
            result += [put_off.pop(0)] if len(put_off) > delay else []
    return result + put_off


def _joined(turns: list[Turn], last_chunk: int) -> list[Turn]:
    """Where the last chunk always goes straight back, it does so in the same turn, and stashes nothing."""
    turning = last_chunk, Leg.FORWARD
    pairs = (pair for pair in pairwise(turns) if (pair[0].chunk, pair[0].leg) == turning)
    if any(following != turn._replace(leg=Leg.BACKWARD) for turn, following in pairs):
        return turns
    kept = (turn for turn in turns if (turn.chunk, turn.leg) != (last_chunk, Leg.BACKWARD))
    return [each._replace(leg=Leg.BOTH) if (each.chunk, each.leg) == turning else each for each in kept]
