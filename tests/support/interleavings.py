"""Judges a small schedule by trying every interleaving of its tasks' starts and ends. It knows nothing of the checker.

A task reads when it starts and writes when it ends. A record sets a flag, and a wait takes it. A collective starts when
each rank of its group has one at the head of a stream.
"""

from collections import defaultdict
from itertools import product


def harm(steps, loaded, members):
    """How some interleaving goes wrong, or None. `loaded` holds the (rank, touch) of what is in memory at the start."""
    machine = _Machine(steps, loaded, members)
    seen, pending = {machine.first}, [machine.first]
    while pending:
        state = pending.pop()
        successors = list(machine.successors(state))
        if None in successors:
            return "wrong read"
        if not successors and not machine.finished(state):
            return "deadlock"
        pending += set(successors) - seen
        seen.update(successors)
    return None


class _Machine:
    """A state is (how many starts and ends each stream has behind it, the flags that are set, each cell's writer)."""

    def __init__(self, steps, loaded, members):
        queues = defaultdict(list)
        for step, streams in enumerate(steps):
            for stream, tasks in streams.items():
                queues[stream] += [(step, task) for task in tasks]
        self.ranks, self.queues, self.members = [rank for rank, _ in queues], list(queues.values()), members
        touches = {(rank, touch) for (rank, _), queue in queues.items() for _, task in queue for touch in task.touches}
        touches.update(loaded)
        cuts = sorted({(rank, t.pool, edge) for rank, t in touches for edge in (t.address, t.address + t.size)})
        index = {cut: number for number, cut in enumerate(cuts)}
        self.cells = {
            (rank, t): range(index[rank, t.pool, t.address], index[rank, t.pool, t.address + t.size])
            for rank, t in touches
        }
        self.first = (0,) * len(queues), frozenset(), self.stored((None,) * len(cuts), loaded)

    def finished(self, state):
        return all(done == 2 * len(queue) for done, queue in zip(state[0], self.queues, strict=True))

    def successors(self, state):
        """None stands for a read of the wrong bytes."""
        progress, flags, memory = state
        entering = defaultdict(lambda: defaultdict(list))
        for stream, (done, queue) in enumerate(zip(progress, self.queues, strict=True)):
            if done == 2 * len(queue):
                continue
            (_, task), rank = queue[done // 2], self.ranks[stream]
            if task.kind.endswith("_record"):
                yield _advanced(progress, [stream], 2), flags | {task.sync_id}, memory
            elif task.kind.endswith("_wait"):
                if task.sync_id in flags:
                    yield _advanced(progress, [stream], 2), flags - {task.sync_id}, memory
            elif done % 2:
                written = [(rank, touch) for touch in task.touches if touch.write]
                yield _advanced(progress, [stream]), flags, self.stored(memory, written)
            elif task.kind == "collective":
                entering[task.group][rank].append(stream)
            else:
                yield self.started(state, [stream])
        for group, heads in entering.items():
            for streams in product(*(heads[rank] for rank in self.members[group])):
                yield self.started(state, streams)

    def started(self, state, streams):
        progress, flags, memory = state
        heads = [self.queues[stream][progress[stream] // 2] for stream in streams]
        if len({(step, task.sequence) for step, task in heads}) > 1:
            return None  # each rank would get the bytes of another collective
        if not all(self.reads_right(self.ranks[s], task, memory) for s, (_, task) in zip(streams, heads, strict=True)):
            return None
        return _advanced(progress, streams), flags, memory

    def reads_right(self, rank, task, memory):
        """A kernel streams its operands, so unless it is made to work in place it would read its own output."""
        during = self.stored(memory, [(rank, touch) for touch in task.touches if touch.write and not touch.in_place])
        reads = (touch for touch in task.touches if not touch.write)
        wanted = (
            (cell, (read.tensor, read.address - read.within)) for read in reads for cell in self.cells[rank, read]
        )
        return all(during[cell] == writer for cell, writer in wanted)

    def stored(self, memory, writes):
        cells = list(memory)
        for rank, write in writes:
            for cell in self.cells[rank, write]:
                cells[cell] = write.tensor, write.address
        return tuple(cells)


def _advanced(progress, streams, by=1):
    return tuple(done + by * (stream in streams) for stream, done in enumerate(progress))
