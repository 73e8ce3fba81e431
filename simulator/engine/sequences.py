"""Numbers a rank's collectives within their groups, from its program alone. Peers meet where the numbers agree."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import count

from npulab.simulator.program.tasks import NO_CALL, Activate, CollectiveTask, Group, Program


def collective_sequences(program: Program, rank: int) -> list[dict[int, int]]:
    """For each collective, stream by stream, its sequence in each micro-batch for which its stream is called."""
    counters: defaultdict[Group | None, Iterator[int]] = defaultdict(count)
    streams = [(None, program.feed), *enumerate(program.streams), (None, program.collect)]
    exchanges = [(stream, task) for stream, tasks in streams for task in tasks if isinstance(task, CollectiveTask)]
    calls, numbers = _calls(program), [counters[task.group_of(rank)] for _, task in exchanges]
    entries = [
        (turn, task.turn, index, micro_batch)
        for index, (stream, task) in enumerate(exchanges)
        for turn, micro_batch in calls.get(stream, [(task.turn, NO_CALL)])
    ]
    sequences: list[dict[int, int]] = [{} for _ in exchanges]
    for _, _, index, micro_batch in sorted(entries):
        sequences[index][micro_batch] = next(numbers[index])
    return sequences


def _calls(program: Program) -> dict[int | None, list[tuple[int, int]]]:
    """For each stream, the turn and the micro-batch of each call that wakes it, itself or through other streams."""

    @cache
    def woken(stream: int) -> list[int]:
        found = [stream]
        for waker in found:
            tasks = program.streams[waker] if waker in program.dormant else ()
            found += (task.stream for task in tasks if isinstance(task, Activate) and task.stream not in found)
        return found

    calls: defaultdict[int | None, list[tuple[int, int]]] = defaultdict(list)
    for task in (task for stream in program.streams for task in stream):
        if isinstance(task, Activate) and task.micro_batch is not None:
            for stream in woken(task.stream):
                calls[stream].append((task.turn, task.micro_batch))
    return calls
