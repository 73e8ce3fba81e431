"""Brings a model of an earlier format up to date, as it is opened. Nothing else knows of those formats."""

from dataclasses import replace

from npulab.compiler.ops.instructions import counted
from npulab.simulator.program.tasks import Kernel, Program, Task


def migrated(program: Program, format: int) -> Program:
    """A program that was read from a file of that `format`, with what the file lacks."""

    def each(tasks: tuple[Task, ...]) -> tuple[Task, ...]:
        return tuple(replace(task, work=counted(task.work)) if isinstance(task, Kernel) else task for task in tasks)

    streams = tuple(map(each, program.streams))
    return replace(program, streams=streams, feed=each(program.feed), collect=each(program.collect))
